"""Environment variables that tell glibc what to do with freed memory."""

# For the pretend GPU. PyTorch keeps a real one's freed memory; taking it back from the system would cost host time.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**33)}
# By default glibc keeps the holes that freed tensors leave, which vary from one piece of work to the next.
RETURN_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**16)}
