"""The lists that the picker shows, one at a time: everything, a repository's files, a folder, a checkpoint's code."""
