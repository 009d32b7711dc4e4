# The COIS paper's name for you882.
defaults: [you882, _self_]
_alias_: twitter1
