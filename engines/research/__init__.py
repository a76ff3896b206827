"""What comes out of training: series of checkpoints, trainer folders and adapters. Importing this needs no torch."""
