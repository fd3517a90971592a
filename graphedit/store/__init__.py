"""Redis: addresses, keys, manifests, uploading and dropping. Nothing here needs TensorFlow."""
