# The COIS paper's name for you1269.
defaults: [you1269, _self_]
_alias_: twitter2
