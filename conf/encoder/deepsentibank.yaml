# DeepSentiBank's scores, from encoder.concepts or encoder.outputs.
_name_: DeepSentiBank
_target_: cois_lightning.training.sentibank.build_deepsentibank_encoder
concepts: null  # a run of +experiment=deepsentibank_concepts
outputs: null  # or the official program's JSON: a file, or a directory of them
trust: ${trust}
