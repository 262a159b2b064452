"""The correctness checks of gpu_check.py and gpu_sanitize.py, and the worker process that runs them."""
