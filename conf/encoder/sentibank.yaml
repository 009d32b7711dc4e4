# SentiBank's scores, from encoder.concepts or encoder.outputs.
_name_: SentiBank
_target_: cois_lightning.training.sentibank.build_sentibank_encoder
concepts: null  # a run of +experiment=sentibank_concepts
outputs: null  # or a directory of the official program's <stem>-biconcept.mat files
trust: ${trust}
