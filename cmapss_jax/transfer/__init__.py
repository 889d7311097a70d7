"""Transfer learning by data augmentation: a source fleet's failures are mapped into the target fleet's domain."""
