"""Argument parsing only: each command is a thin call of one public function."""
