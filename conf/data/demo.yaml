# Generated scenes, in which a small face determines the label.
_name_: demo
_target_: cois_lightning.data.datasets.demo.generate_demo
images: 500
seed: 0
