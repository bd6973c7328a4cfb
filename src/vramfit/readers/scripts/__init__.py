"""Scripts, notebooks and launch commands, which are read and never run.

`python`, `notebook` and `shell` follow the text, `launch` collects what they start, `training` knows the calls,
`gather` turns a trainer into its keys, and `script_file` hands those to the same readers as a training file's.
"""
