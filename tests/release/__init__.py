"""What release 0.1.0 wrote and offered. `record.py` says how the files here were made."""
