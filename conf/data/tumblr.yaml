# Your posts on five levels, as `cois data votes` writes them.
defaults: [table, _self_]
_name_: tumblr
classes: [-2, -1, 0, 1, 2]
