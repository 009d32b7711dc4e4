# @package detector
# Every category name is a separate class.
classes: null
