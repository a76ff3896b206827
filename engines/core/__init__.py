"""What every other package uses: errors, progress, options, messages, events, the protocols, files and threads."""
