"""A zero-shot head, which is built from text prompts and learns from neither labels nor images."""

import re

import torch
from torch import Tensor
from torch.nn.functional import pad

from cois_lightning.models.encoders.siglip_text import PRESENCE_LOGIT_THRESHOLD, SiglipTextEncoder
from cois_lightning.models.fit_context import FitContext
from cois_lightning.models.heads import prompts
from cois_lightning.models.heads.prompt_logistic import PromptPriorLogistic
from cois_lightning.models.weights import Weights

_FALLBACK_CLASS_PATTERN = re.compile(
    r"others?|none|neither|absent|background|rest|no|(no|not|non)[\W_].+"
)


class ZeroShotHead(PromptPriorLogistic):
    """A head with SigLIP's image-text logits, so that classes can be imbalanced or even absent.

    A *fallback class*, such as `other` or `no protest`, has no appearance to describe. Its logit is
    a constant threshold, so that it is predicted where no other class matches. A class that has an
    entry in `descriptions` is never a fallback class. The constructor is that of the base class.
    """

    def fit(self, features: Tensor, context: FitContext) -> Tensor:
        """Set the weights to the text embeddings of the classes.

        Args:
            features: The fused vectors of the training images, `(images, width)`. The weights
                depend only on the norm that the fusion gives to every embedding.
            context: The fold's training data, of which only the classes are used.

        Returns:
            The logits of `features`, `(images, classes)`.
        """
        targets = context.targets
        text_encoder = SiglipTextEncoder(Weights(self.text_weights))
        class_embeddings = self._embed_classes(targets)
        logit_scale, logit_bias = text_encoder.load_logit_scale_and_bias()

        described_names = {str(name).casefold() for name in self.descriptions}
        undescribed_names = {
            index: name
            for index, name in enumerate(map(str.casefold, targets.classes))
            if name and name not in described_names
        }
        is_fallback = torch.zeros(len(targets.classes), dtype=torch.bool)
        if targets.ordered:
            # The logits of the first and last class then differ as those of their prompts do.
            class_embeddings = class_embeddings / 2
        else:
            for index, name in undescribed_names.items():
                is_fallback[index] = bool(_FALLBACK_CLASS_PATTERN.fullmatch(name))
        if is_fallback.any():  # the other classes are objects to detect, as in `CategoryModel`
            for index, name in undescribed_names.items():
                class_embeddings[index] = text_encoder.embed(
                    prompts.make_object_prompts(name)
                ).mean(dim=0)

        embedding_width = class_embeddings.shape[1]
        embedding_norm = features[0, :embedding_width].norm()
        weight = logit_scale / embedding_norm * class_embeddings * ~is_fallback[:, None]
        self.weight = pad(weight, (0, features.shape[1] - embedding_width))
        self.bias = torch.where(is_fallback, PRESENCE_LOGIT_THRESHOLD, logit_bias)
        return self(features)
