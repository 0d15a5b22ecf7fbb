"""Small models with data. `FAST` must be exact on the fast path, and `SLOW` exact on any."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.loops import Case, labelled, mlp

COUNT = 8


class Net(nn.Module):
    """A module from a function and the layers or tensors that it uses."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def case(model, *shape, **more):
    return Case(model.double(), labelled(torch.randn(COUNT, *shape)), **more)


def stack(*layers, shape):
    body = nn.Sequential(*layers, nn.Flatten()).eval()
    width = body(torch.zeros(2, *shape)).shape[1]
    return case(nn.Sequential(body.train(), nn.Linear(width, 3)), *shape)


def net(function, *shape, **parts):
    return case(Net(function, head=nn.Linear(6, 3), **parts), *shape)


def tokens(model, length=5):
    return Case(model.double(), labelled(torch.randint(20, (COUNT, length))))


def frozen_batch_norm(trains):
    made = stack(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4).requires_grad_(trains), shape=(2, 7))
    made.model.eval()[0][1].running_mean.normal_()
    return made


def tied(m, ids):
    return F.linear(m.mix(m.table(ids)).tanh(), m.table.weight).mean(1)[:, :3]


def in_place(m, x):
    h = m.a(x)
    h += m.shift
    h *= m.scale
    return m.head(F.relu(h, inplace=True).mean(1))


def position_first(m, ids):
    h = m.position(torch.arange(5).expand(len(ids), 5))
    h += m.table(ids)
    return m.head(h.tanh().mean(1))


def set_item(m, x):
    h = m.a(x).clone()
    h[:, 0] = m.token
    return m.head(h.tanh().mean(1))


def sorted_rows(m, x):
    order = x[:, 0].argsort()
    return m.head(m.a(x[order]).tanh()[order.argsort()])


def experts(m, x):
    h, left = m.a(x), x[..., 0] > 0
    out = torch.zeros_like(h)
    out[left], out[~left] = m.b(h[left]), m.c(h[~left])
    return m.head(out.tanh().mean(1))


def sequence_first():
    made = net(lambda m, x: m.head(m.layer(x).mean(0)), COUNT, 6, layer=nn.TransformerEncoderLayer(6, 2, 8, 0.0))
    made.loss = lambda model, batch: F.cross_entropy(model(batch[0].transpose(0, 1)), batch[1])
    made.options = {"batch_first": False}
    return made


def square_mask():
    layer = nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True)
    made = net(lambda m, x, mask: m.head(m.layer(x, mask).mean(1)), COUNT, 6, layer=layer)
    mask = nn.Transformer.generate_square_subsequent_mask(COUNT).double()
    made.loss = lambda model, batch: F.cross_entropy(model(batch[0], mask), batch[1])
    return made


def zero_start():
    made = net(lambda m, x: m.head(x + m.up(m.down(x))), 4, 6, down=nn.Linear(6, 2), up=nn.Linear(2, 6, bias=False))
    nn.init.zeros_(made.model.up.weight)
    made.loss = lambda model, batch: F.cross_entropy(model(batch[0]).mean(1), batch[1])
    return made


def opacus_layer(name, function, *args):
    import opacus.layers

    return net(function, 4, 6, layer=getattr(opacus.layers, name)(*args, batch_first=True))


def padded_text():
    records = []
    for length in torch.randint(3, 9, (COUNT,)):
        mask = (torch.arange(8) < length).long()
        ids = torch.randint(1, 40, (8,)) * mask
        records.append({"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask.bool(), -100)})
    return records


def gpt2(head="GPT2LMHeadModel", vocabulary=40):
    import transformers

    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = transformers.GPT2Config(
        vocab_size=vocabulary, n_positions=12, n_embd=32, n_layer=2, n_head=2, pad_token_id=0, bos_token_id=1,
        eos_token_id=1, **dropouts,
    )  # fmt: skip
    return text_case(getattr(transformers, head)(config), head)


def bert(head="BertForMaskedLM", **more):
    import transformers

    config = transformers.BertConfig(
        vocab_size=40, hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24,
        max_position_embeddings=12, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **more,
    )  # fmt: skip
    return text_case(getattr(transformers, head)(config), head)


def llama():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=40, hidden_size=32, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2
    )
    return text_case(transformers.LlamaForCausalLM(config), "")


def text_case(model, head):
    records = padded_text()
    if "Classification" in head:
        for record in records:
            record["labels"] = torch.randn(()).double() if model.config.num_labels == 1 else torch.randint(2, ())
    return Case(model.double(), records, lambda model, batch: model(**batch).loss)


def own_token_loss():
    def loss(model, batch):
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten(), label_smoothing=0.1)

    made = gpt2()
    made.loss = loss
    return made


def graphs(sizes=(3, 7, 1, 12, 5, 30, 4, 9)):
    from torch_geometric.data import Data

    made = []
    for size in sizes:
        edges = torch.randint(size, (2, 2 * size - 2))
        features = {"x": torch.randn(size, 24).double(), "edge_attr": torch.randn(edges.shape[1], 2).double()}
        made.append(Data(edge_index=edges, y=torch.randint(3, (1,)), node_y=torch.randint(3, (size,)), **features))
    return made


def gnn(make, *, head=True, records=None, edges=False):
    import torch_geometric.nn as geometric
    from torch_geometric.data import Batch

    def forward(m, x, edge_index, batch, *edge_attr):
        h = m.second(m.first(x, edge_index, *edge_attr).tanh(), edge_index, *edge_attr)
        return m.head(geometric.global_mean_pool(h, batch))

    def loss(model, batch):
        return F.cross_entropy(model(batch.x, batch.edge_index, batch.batch, *[batch.edge_attr] * edges), batch.y)

    model = Net(
        forward, first=make(geometric), second=make(geometric), head=nn.Linear(24, 3) if head else nn.Identity()
    )
    return Case(model.double(), records or graphs(), loss, Batch.from_data_list)


def node_labels():
    made = gnn(lambda g: g.GCNConv(24, 24))
    made.model.function = lambda m, data: m.head(m.second(m.first(data.x, data.edge_index), data.edge_index))
    made.loss = lambda model, batch: F.cross_entropy(model(batch), batch.node_y)
    return made


def gin(g, **more):
    return g.GINConv(nn.Sequential(nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 24)), **more)


def encoder():
    return nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True)


FAST = {
    "mlp": mlp,
    "linear, long sequence": lambda: stack(nn.Linear(4, 3), shape=(9, 4)),
    "linear, short sequence": lambda: stack(nn.Linear(20, 30), nn.ReLU(inplace=True), shape=(2, 2, 20)),
    "linear, wide over many tokens": lambda: stack(nn.Linear(140, 150), nn.AvgPool1d(50), shape=(65, 140)),
    "conv1d": lambda: stack(nn.Conv1d(2, 4, 3, stride=2, padding=1), shape=(2, 9)),
    "conv2d": lambda: stack(nn.Conv2d(2, 4, (3, 2), (2, 1), (1, 2), (1, 2)), nn.MaxPool2d(2), shape=(2, 7, 6)),
    "conv2d, wide": lambda: stack(nn.Conv2d(3, 16, 1), nn.Conv2d(16, 24, 3, 2, 1), shape=(3, 4, 4)),
    "conv2d, groups": lambda: stack(nn.Conv2d(4, 6, 3, groups=2), nn.Conv2d(6, 6, 2, groups=6), shape=(4, 5, 5)),
    "conv2d, same": lambda: stack(nn.Conv2d(2, 3, (2, 3), padding="same", dilation=(1, 2)), shape=(2, 5, 5)),
    "conv2d, reflect": lambda: stack(nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"), shape=(2, 5, 5)),
    "conv3d": lambda: stack(nn.Conv3d(2, 3, 2, padding="valid", bias=False), shape=(2, 3, 4, 3)),
    "transposed conv": lambda: stack(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), shape=(4, 3, 3)),
    "transposed conv, wide": lambda: stack(nn.ConvTranspose1d(16, 12, 3, 2), shape=(16, 2)),
    "conv over frames": lambda: net(
        lambda m, x: m.head(m.conv(x.flatten(0, 1)).view(len(x), -1, 6).mean(1)), 3, 2, 4, conv=nn.Conv1d(2, 3, 3)
    ),
    "layer norm": lambda: stack(nn.Linear(4, 5), nn.LayerNorm((3, 5)), nn.LayerNorm(5, bias=False), shape=(3, 4)),
    "group norm": lambda: stack(nn.Conv2d(2, 4, 2), nn.GroupNorm(2, 4), shape=(2, 4, 4)),
    "rms norm": lambda: stack(nn.Linear(4, 5), nn.RMSNorm(5), shape=(3, 4)),
    "instance norm": lambda: stack(nn.InstanceNorm1d(2, affine=True), shape=(2, 6)),
    "frozen batch norm": lambda: frozen_batch_norm(False),
    "batch norm on fixed statistics": lambda: frozen_batch_norm(True),
    "embedding": lambda: tokens(nn.Sequential(nn.Embedding(20, 4, padding_idx=3), nn.Flatten(), nn.Linear(120, 3)), 30),
    "embedding bag": lambda: tokens(nn.Sequential(nn.EmbeddingBag(20, 4, padding_idx=3), nn.Linear(4, 3))),
    "embedding bag, max": lambda: tokens(nn.Sequential(nn.EmbeddingBag(20, 4, mode="max"), nn.Linear(4, 3)), 9),
    "sparse embedding": lambda: tokens(nn.Sequential(nn.Embedding(20, 4, sparse=True), nn.Flatten(), nn.Linear(20, 3))),
    "tied weights": lambda: tokens(Net(tied, table=nn.Embedding(20, 16), mix=nn.Linear(16, 16))),
    "tied weights, long": lambda: tokens(Net(tied, table=nn.Embedding(20, 4), mix=nn.Linear(4, 4)), 30),
    "layer called twice": lambda: net(lambda m, x: m.head(m.a(m.a(x).tanh())), 6, a=nn.Linear(6, 6)),
    "matmul and transposes": lambda: net(lambda m, x: m.head((x @ m.w).tanh() @ m.w.t()), 6, w=torch.randn(6, 6)),
    "class token": lambda: net(
        lambda m, x: m.head(m.layer(torch.cat([m.token.expand(len(x), -1, -1), x], 1) + m.position[:, :5])[:, 0]),
        4, 6, token=torch.randn(1, 1, 6), position=torch.randn(1, 9, 6), layer=encoder(),
    ),
    "scalars": lambda: net(lambda m, x: m.head((m.b - x) * (1 + m.a)) / m.t.exp(), 6,
                           a=torch.randn(6), b=torch.randn(1), t=torch.tensor(0.3)),
    "in place": lambda: net(in_place, 4, 6, a=nn.Linear(6, 6), shift=torch.randn(6), scale=torch.randn(4, 1)),
    "position first": lambda: tokens(
        Net(position_first, table=nn.Embedding(20, 6), position=nn.Embedding(5, 6), head=nn.Linear(6, 3))
    ),
    "sequence first, as long as the batch": sequence_first,
    "mask as large as the batch": square_mask,
    "adapter that starts at zero": zero_start,
    "lstm": lambda: net(lambda m, x: m.head(m.rnn(x)[0][:, -1]), 4, 6, rnn=nn.LSTM(6, 3, 2, True, True, 0, True)),
    "gru state": lambda: net(lambda m, x: m.head(m.rnn(x)[1][0]), 4, 6, rnn=nn.GRU(6, 6, batch_first=True)),
    "gpt2": gpt2,
    "gpt2, wide vocabulary": lambda: gpt2(vocabulary=1200),
    "wide classifier": lambda: case(nn.Linear(4, 1000), 4),
    "gpt2, own loss": own_token_loss,
    "gpt2 classifier": lambda: gpt2("GPT2ForSequenceClassification"),
    "bert": bert,
    "bert classifier": lambda: bert("BertForSequenceClassification"),
    "bert regressor": lambda: bert("BertForSequenceClassification", num_labels=1),
    "llama": llama,
    "gcn": lambda: gnn(lambda g: g.GCNConv(24, 24)),
    "gat": lambda: gnn(lambda g: g.GATConv(24, 12, heads=2)),
    "gat with edge features": lambda: gnn(lambda g: g.GATConv(24, 24, edge_dim=2), edges=True),
    "gatv2": lambda: gnn(lambda g: g.GATv2Conv(24, 24, heads=2, concat=False)),
    "sage, no head": lambda: gnn(lambda g: g.SAGEConv(24, 24), head=False),
    "gin, no head": lambda: gnn(gin, head=False),
    "gin, learnt eps": lambda: gnn(lambda g: gin(g, train_eps=True)),
    "graphs of equal size": lambda: gnn(lambda g: g.GCNConv(24, 24), records=graphs([COUNT] * COUNT)),
    "node labels": node_labels,
}  # fmt: skip

SLOW = {
    "projected lstm": lambda: net(
        lambda m, x: m.head(m.rnn(x)[0][:, -1]), 4, 6, rnn=nn.LSTM(6, 7, batch_first=True, proj_size=6)
    ),
    "prelu": lambda: stack(nn.Linear(4, 5), nn.PReLU(), shape=(4,)),
    "einsum": lambda: net(lambda m, x: m.head(torch.einsum("bi,ij->bj", x, m.w)), 6, w=torch.randn(6, 6)),
    "bilinear": lambda: net(lambda m, x: m.head(m.a(x, x)), 6, a=nn.Bilinear(6, 6, 6)),
    "weight norm": lambda: stack(nn.utils.parametrizations.weight_norm(nn.Linear(4, 5)), shape=(4,)),
    "product of parameters": lambda: net(
        lambda m, x: m.head(x @ (m.a @ m.b)), 6, a=torch.randn(6, 2), b=torch.randn(2, 6)
    ),
    "cross attention": lambda: net(
        lambda m, x: m.head(m.attend(m.query.expand(len(x), -1, -1), x, x)[0][:, 0]),
        4, 6, query=torch.randn(1, 2, 6), attend=nn.MultiheadAttention(6, 2, batch_first=True),
    ),
    "set item": lambda: net(set_item, 4, 6, a=nn.Linear(6, 6), token=torch.randn(6)),
    "rows sorted by data": lambda: net(sorted_rows, 6, a=nn.Linear(6, 6)),
    "mixture of experts": lambda: net(experts, 4, 6, a=nn.Linear(6, 6), b=nn.Linear(6, 6), c=nn.Linear(6, 6)),
    "loop over examples": lambda: net(lambda m, x: m.head(torch.stack([m.a(row) for row in x])), 6, a=nn.Linear(6, 6)),
    "opacus lstm": lambda: opacus_layer("DPLSTM", lambda m, x: m.head(m.layer(x)[0][:, -1]), 6, 6),
}  # fmt: skip


def with_loss(loss):
    made = mlp(COUNT)
    made.loss = lambda model, batch: loss(model, *batch)
    return made


def ragged():
    made = net(lambda m, x: m.head(m.a(x).tanh().mean(1)), 4, 6, a=nn.Linear(6, 6))
    made.records = [(torch.randn(1 + index % 3, 6).double(), y) for index, (_, y) in enumerate(made.records)]
    return made


def gradient_penalty(model, x, y):
    loss = F.cross_entropy(model(x.requires_grad_()), y)
    return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()


def reversed_gradient(m, x):
    if (h := m.a(x)).requires_grad:
        h.register_hook(torch.neg)
    return m.head(h)


def weights_in_a_closure():
    made = mlp(COUNT)
    made.model.held = [*made.model.parameters()]
    made.loss = lambda m, batch: F.cross_entropy(m(batch[0]), batch[1]) + sum(one.abs().sum() for one in m.held) / 50
    return made


def texts():
    def loss(model, batch):
        return F.cross_entropy(model(torch.tensor([[*map(ord, batch["text"][0])]]) % 20), batch["label"])

    records = [{"text": "abcdefghij"[index : 2 * index + 1], "label": index % 3} for index in range(COUNT)]
    return Case(nn.Sequential(nn.EmbeddingBag(20, 4), nn.Linear(4, 3)).double(), records, loss)


class Rounded(torch.autograd.Function):
    """The straight-through estimator."""

    @staticmethod
    def forward(weight):
        return weight.round(decimals=1)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient

    generate_vmap_rule = True


def checkpointed(m, x):
    return m.head(checkpoint(lambda h: m.a(h).tanh(), x, use_reentrant=False))


# What only the engine's own loop can train, and what vmap alone would get wrong.
PER_RECORD = {
    "ragged": ragged,
    "texts": texts,
    "branch on the data": lambda: net(lambda m, x: m.head(m.a(x) if x.sum() > 0 else -x), 6, a=nn.Linear(6, 6)),
    "loop as long as the data says": lambda: net(
        lambda m, x: m.head(sum(m.a(x * k) for k in range(1 + int(x.abs().max())))), 6, a=nn.Linear(6, 6)
    ),
    "batch norm over one record": lambda: stack(nn.BatchNorm1d(2, track_running_stats=False), shape=(2, 7)),
    "gradient penalty": lambda: with_loss(gradient_penalty),
    "jacobian": lambda: with_loss(lambda m, x, y: torch.func.jacrev(m)(x).square().sum()),
    "forward-mode derivative": lambda: with_loss(lambda m, x, y: torch.func.jvp(m, (x,), (x,))[1].square().sum()),
    "vmap of its own": lambda: with_loss(
        lambda m, x, y: (torch.vmap(m)(torch.eye(5).double()) * x[0, :, None]).sin().sum()
    ),
    "penalty on the weights": lambda: with_loss(
        lambda m, x, y: F.cross_entropy(m(x), y) + sum(p.square().sum() for p in m.parameters() if p.requires_grad)
    ),
    "weights in a closure": weights_in_a_closure,
    "detached weight": lambda: net(lambda m, x: m.head(x @ m.head.weight.data.T @ m.head.weight.detach()), 6),
    "no_grad teacher": lambda: with_loss(lambda m, x, y: F.mse_loss(m(x), torch.no_grad()(m)(2 * x))),
    "hook": lambda: net(reversed_gradient, 6, a=nn.Linear(6, 6)),
    "checkpointed": lambda: net(checkpointed, 6, a=nn.Linear(6, 6)),
    "no batch dimension": lambda: net(
        lambda m, x: m.head(m.a(x[0]).flatten())[None], 2, 4, a=nn.Conv1d(2, 3, 3)
    ),
    "scaled table with a padding row": lambda: tokens(
        Net(lambda m, ids: F.embedding(ids % 4, 2 * m.table, padding_idx=1).sin().sum(1), table=torch.randn(4, 3))
    ),
    "table by frequency": lambda: tokens(
        nn.Sequential(nn.Embedding(20, 4, scale_grad_by_freq=True), nn.Flatten(), nn.Linear(120, 3)), 30
    ),
    "table by the plain operation": lambda: tokens(
        Net(lambda m, ids: torch.embedding(m.table, ids % 4, 1).sin().sum(1), table=torch.randn(4, 3))
    ),
    "transposed without a gradient": lambda: net(lambda m, x: m.head(x) + x @ torch.no_grad()(m.head.weight.t)(), 6),
    "parameter by name": lambda: net(lambda m, x: x @ m.get_parameter("head.weight").T, 6),
    "custom function": lambda: net(lambda m, x: F.linear(x, Rounded.apply(m.head.weight)), 6),
    "changes its batch": lambda: with_loss(lambda m, x, y: F.cross_entropy(m(x.div_(2)), y)),
}  # fmt: skip
