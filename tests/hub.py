"""A stand-in for the Hugging Face hub: its cache on disk, read offline."""

import hashlib

from huggingface_hub import constants


class Hub:
    def __init__(self, folder, monkeypatch):
        self.folder = folder
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def snapshot(self, name, revision="main"):
        """The folder for a repository's files at a revision. Its name is the commit."""
        home = self.folder / f"models--{name.replace('/', '--')}"
        commit = hashlib.sha1(f"{name}@{revision}".encode()).hexdigest()
        for part in ("refs", f"snapshots/{commit}"):
            (home / part).mkdir(parents=True, exist_ok=True)
        (home / "refs" / revision).write_text(commit)
        return home / "snapshots" / commit
