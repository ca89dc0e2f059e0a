"""Episode types, the learner protocol, samplers and data augmentation."""
