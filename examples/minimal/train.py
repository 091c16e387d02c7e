import torch

import truestep


class Regression(truestep.Trial):
    def train_data(self):
        inputs = torch.randn(1000, 8)
        return torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())

    def loss(self, model, batch):
        inputs, targets = batch
        return (model(inputs) - targets).square().sum()  # a sum: truestep takes the mean over the global batch


with truestep.init(output_dir="runs/minimal", recipe=truestep.Recipe(global_batch_size=50)) as context:
    model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    context.wrap(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    truestep.Trainer(Regression(), context).fit(max_length=truestep.Epoch(15))
