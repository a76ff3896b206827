"""Markdown laid out as rows. Its modules import the parser, which the app's first frame does not wait for."""

# How the log finds a code block's parts among the rows.
COPY_CODE, SAVE_CODE = "copy-code", "save-code"
CODE_MARGIN, WRAP_MARK = "muted on-tint", "↪"
