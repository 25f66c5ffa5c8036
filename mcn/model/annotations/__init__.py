"""Reads manifests and annotation tools' files into labeled images and time ranges. Needs no PyTorch."""
