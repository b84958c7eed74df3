"""Who owns the bytes: devices, pools, leases, tensors and batches. Start with ``_pool.py``."""
