"""Writes `pytorch/`: state dicts, and what PyTorch predicts with them. Run it in that folder."""

import numpy as np
import torch
from safetensors.torch import save_model
from torch import nn


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 4, 3, bias=False),
            nn.BatchNorm2d(4),
            nn.PReLU(4),
            nn.Conv2d(4, 8, 1, groups=2),
            nn.Conv2d(8, 16, 3, groups=8),
        )
        self.head = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(96), nn.Linear(96, 2))

    def forward(self, x):
        return self.head(self.features(x.permute(0, 3, 1, 2)))


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.up = nn.Linear(3, 24), nn.ConvTranspose2d(4, 4, 2, stride=2)

    def forward(self, x):
        return self.up(self.project(x).relu().view(-1, 4, 2, 3)).permute(0, 2, 3, 1)


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 4)
        self.gru = nn.GRU(4, 2, num_layers=2, bidirectional=True, batch_first=True)
        self.lstm, self.rnn = nn.LSTM(4, 4, batch_first=True), nn.RNN(4, 4, batch_first=True)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.words = nn.Linear(4, 9, bias=False)
        self.words.weight = self.embedding.weight

    def forward(self, ids):
        x = self.rnn(self.lstm(self.gru(self.embedding(ids))[0])[0])[0]
        return self.words(self.attention(x, x, x)[0])


class Twins(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.ModuleDict({"up": nn.Linear(3, 3), "down": nn.Linear(3, 3)}) for _ in range(2)
        )

    def forward(self, x):
        for block in self.blocks:
            x = block["down"](block["up"](x).tanh())
        return x


def write(name, model, x):
    state = model.eval().state_dict()
    for key, value in state.items():
        if value.is_floating_point():
            low = 0.5 if "running_var" in key else -0.5
            value.uniform_(low, low + 1)
    np.savez(f"{name}.io.npz", x=x.numpy(), y=model(x).detach().numpy())
    save_model(model, f"{name}.safetensors")
    optimizer = torch.optim.Adam(model.parameters())
    model(x).sum().backward()
    wrapped = {f"module.{key}": value for key, value in state.items()}
    torch.save({"epoch": 1, "model": wrapped, "optimizer": optimizer.state_dict()}, f"{name}.pt")


torch.manual_seed(0)
write("images", Images(), torch.randn(2, 6, 7, 3))
write("generator", Generator(), torch.randn(2, 3))
write("sequences", Sequences(), torch.randint(9, (2, 5)))
write("twins", Twins(), torch.randn(2, 3))

whole = torch.arange(24.0).reshape(4, 6)
views = {"turned": whole.T, "gaps": whole[1:, ::2], "repeated": whole[0].expand(2, 6)}
views |= {"half": whole.bfloat16(), "parameter": nn.Parameter(whole), "scalar": whole[1, 1]}
torch.save(views, "views.pt")
torch.save(nn.Linear(1, 1), "module.pt")
torch.save({"weight": whole}, "before_1.6.pt", _use_new_zipfile_serialization=False)
