"""Who owns the bytes: devices, pools, leases, tensors and batches."""
