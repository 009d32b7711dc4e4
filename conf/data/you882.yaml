# The 882 images of you1269 on which all five raters agree.
defaults: [you1269, _self_]
_name_: you882
agree: 5
