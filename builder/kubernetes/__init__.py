"""From an image to ready pods: manifests, rollout, diagnosis."""
