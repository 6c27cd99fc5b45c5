"""What is kept on disk: files, tables, and a run's folder with its lock and its identity."""
