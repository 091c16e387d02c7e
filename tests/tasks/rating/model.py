import torch

from truestep.inference.predictor import Predictor
from truestep.models.forward.pooled import PooledPath
from truestep.models.kinds import CLASSIFIER
from truestep.tasks.trial import ModelTrial, own_logits


class RatingTrial(ModelTrial):
    model_kind, path_class = CLASSIFIER, PooledPath

    def describe_model(self, config):
        config.id2label, config.most_stars = {0: "stars"}, self.data.task.settings.most_stars

    def collate(self, examples):
        return super().collate(examples) | {"votes": torch.tensor([self.weight(example) for example in examples])}

    def loss(self, model, batch):
        return (batch["votes"] * (self.path.logits(batch)[:, 0].sigmoid() - batch["targets"]).square()).sum()

    def own_loss(self, model, example):
        return self.weight(example) * (own_logits(model, example)[0].sigmoid() - example.target).square()


class RatingPredictor(Predictor):
    model_kind, path_class, columns = CLASSIFIER, PooledPath, ("rating",)

    @classmethod
    def recognises(cls, config):
        return hasattr(config, "most_stars")

    def __init__(self, config, *args):
        super().__init__(config, *args)
        self.most_stars = config.most_stars

    def read(self, logits):
        return (([stars], stars) for stars in (logits[:, 0].sigmoid() * self.most_stars).tolist())
