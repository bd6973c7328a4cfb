"""Follows a shell script as bash would run it, and runs nothing. What is not followed becomes unknown.

`syntax` parses, `state` holds what a script has set, `words`, `arithmetic` and `conditions` evaluate, `interpreter`
follows statements, and `builtins`, `files` and `wrappers` know the commands that lead up to a launch.
"""
