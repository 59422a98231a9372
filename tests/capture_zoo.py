"""One small call of every operator that capture records, in awkward layouts."""

import warnings

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence


def train(y):
    (y * torch.randn_like(y)).sum().backward()


def images(device):
    x = torch.randn(2, 4, 9, 10, device=device, requires_grad=True)
    last = x.contiguous(memory_format=torch.channels_last)
    train(nn.Conv2d(4, 6, 3, padding="same", groups=2, device=device)(x))
    y = nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2, device=device)(x.transpose(2, 3))
    train(y.permute(0, 2, 3, 1).contiguous())
    train(nn.Conv1d(4, 3, 2, dilation=2, device=device)(x[:, :, 1, 1:8]))
    nn.BatchNorm2d(4, device=device)(last).sum().backward()
    train(nn.InstanceNorm2d(4, affine=True, track_running_stats=True, device=device)(x))
    train(nn.GroupNorm(2, 4, device=device)(x))
    train(nn.LayerNorm((9, 10), device=device)(x))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        train(nn.utils.weight_norm(nn.Linear(10, 3, device=device))(x))
    train(F.max_pool2d(x, 3, 2, 1))
    train(F.max_pool2d(x, 2, return_indices=True)[0])
    train(F.avg_pool2d(x, 3, padding=1, count_include_pad=False))
    train(F.adaptive_avg_pool2d(x, (None, 2)))
    train(F.adaptive_max_pool1d(x[0], 3))
    train(F.avg_pool1d(x[0, 0].unfold(0, 4, 1), 2))
    grid = torch.rand(1, 5, 5, 2, device=device, requires_grad=True).expand(2, -1, -1, -1)
    train(F.grid_sample(x, grid, align_corners=True))
    with torch.autocast(device, torch.bfloat16):
        y = nn.Conv2d(4, 4, 1, device=device)(x)
    train(y)
    y = nn.Conv2d(4, 2, 2, device=device)(x).tanh().sum()
    torch.autograd.grad(y, x, create_graph=True)[0].square().sum().backward()


def sequences(device):
    x = torch.randn(5, 3, 4, device=device, requires_grad=True)
    y, (h, _) = nn.LSTM(4, 6, 2, bidirectional=True, device=device)(x)
    train(y.sum() + h[0])
    train(nn.GRU(4, 6, batch_first=True, device=device)(x)[0])
    train(nn.RNN(4, 6, device=device)(pack_padded_sequence(x, [5, 3, 2]))[0].data)
    train(nn.LSTMCell(4, 6, device=device)(x[0])[0])
    train(nn.GRUCell(4, 6, device=device)(x[0]))
    flat, padded = torch.tensor([1, 2, 3, 1]), torch.ones(3, 2, dtype=torch.long)
    train(F.ctc_loss(x.log_softmax(2), flat.to(device), [5, 4, 5], [1, 1, 2]))
    lengths = torch.tensor([5, 5, 5]), torch.tensor([1, 1, 2])
    train(F.ctc_loss(x.log_softmax(2), padded.to(device), *lengths, blank=3, reduction="none"))


def attention(device):
    layer = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0, batch_first=True, device=device)
    x = torch.randn(3, 5, 16, device=device)
    padding = torch.zeros(3, 5, dtype=torch.bool, device=device)
    train(layer(x, src_key_padding_mask=padding))
    layer.eval()
    with torch.no_grad():
        layer(x)
        layer(x, src_key_padding_mask=padding)
        layer(x, torch.zeros(5, 5, dtype=torch.bool, device=device))
        layer.self_attn(x, x, x)
        layer.self_attn(x, x, x, key_padding_mask=padding, need_weights=False)
    if torch.__version__ >= "2.5":
        train(F.rms_norm(x.requires_grad_(), [16], eps=1e-6))
        query = torch.randn(2, 5, 4, 8, device=device, requires_grad=True).transpose(1, 2)
        key = torch.randn(2, 2, 7, 8, device=device)
        mask = torch.ones(5, 7, dtype=torch.bool, device=device)
        train(F.scaled_dot_product_attention(query, key, key, mask, enable_gqa=True, scale=0.5))


def everything(device="cpu"):
    for part in (images, sequences, attention):
        part(device)


if __name__ == "__main__":
    everything()
