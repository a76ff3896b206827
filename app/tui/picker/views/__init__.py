"""The picker's lists, shown one at a time: the home list, a repository's files, a folder, a checkpoint's code."""
