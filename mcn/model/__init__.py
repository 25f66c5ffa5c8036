"""What serving and training share: readers, the model file, runtimes and the predictor."""
