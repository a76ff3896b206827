"""What every other package uses: errors, progress, options, messages, the engine contract and files."""
