"""DGL-KE's definitions, one triple at a time in float64. Nothing here comes from the package."""

import math

import numpy as np
import torch


def _complex(rows):
    return torch.complex(*rows.chunk(2, -1))


def score(model, h, r, t, projection=None):
    """f(h, r, t). `h` or `t` may be a matrix of candidates."""
    gamma = model.gamma
    match model.model_name:
        case "TransE_l1":
            return gamma - (h + r - t).norm(1, -1)
        case "TransE_l2":
            return gamma - (h + r - t).norm(2, -1)
        case "TransR":
            p = projection.reshape(h.shape[-1], len(r))
            return gamma - (h @ p + r - t @ p).norm(1, -1)
        case "RESCAL":
            return (h @ r.reshape(h.shape[-1], -1) * t).sum(-1)
        case "DistMult":
            return (h * r * t).sum(-1)
        case "ComplEx":
            return (_complex(h) * _complex(r) * _complex(t).conj()).sum(-1).real
        case "RotatE":
            turn = torch.exp(1j * math.pi * r / ((gamma + 2) / model.hidden_dim))
            return gamma - (_complex(h) * turn - _complex(t)).abs().sum(-1)
        case "SimplE":
            (h1, h2), (r1, r2), (t1, t2) = (x.chunk(2, -1) for x in (h, r, t))
            return ((h1 * r1 * t2 + t1 * r2 * h2).sum(-1) / 2).clamp(-20, 20)


def _loss(settings, x):
    return (settings.margin - x).relu() if settings.hinge else torch.logaddexp(-x, x * 0)


def step(settings, tables, batch):
    """The losses, and Adagrad's blocks as (table, ids, a gradient for each id)."""
    loss, n, size = settings.loss, settings.batch.neg_sample_size, len(batch.anchors)
    distinct, places = np.unique([batch.anchors, batch.answers], return_inverse=True)
    reads = [("entities", distinct), ("entities", batch.negatives), ("relations", batch.relations)]
    reads += [("projections", batch.relations)] * 2 * ("projections" in tables)
    leaves = [torch.tensor(tables[name][ids]).double().requires_grad_() for name, ids in reads]
    positives, negatives, relations, *projections = leaves
    anchors, answers = positives[places.reshape(2, -1)]

    def f(i, candidates, which):
        h, t = (anchors[i], candidates) if batch.side == "tail" else (candidates, anchors[i])
        return score(settings.model, h, relations[i], t, *(p[i] for p in projections[which:][:1]))

    pos = neg = 0
    for i in range(size):
        chunk = list(range(i - i % n, i - i % n + n))
        others = [j for j in chunk if j != i and settings.batch.neg_deg_sample]
        true, false = f(i, answers[i], 0), f(i, torch.cat([answers[others], negatives[chunk]]), 1)
        weight = float(batch.weights[i]) / size
        if loss.pairwise:
            pos = neg = neg + weight * _loss(loss, true - false).mean()
            continue
        shares = 1 / len(false)
        if loss.neg_adversarial_sampling:
            shares = (loss.adversarial_temperature * false.detach()).softmax(0)
        pos = pos + weight * _loss(loss, true)
        neg = neg + weight * (shares * _loss(loss, -false)).sum()
    losses = {"loss": (pos + neg) / 2} | (
        {} if loss.pairwise else {"pos_loss": pos, "neg_loss": neg}
    )
    if loss.regularization_coef and loss.regularization_norm:
        powers = sum(leaf.abs().pow(loss.regularization_norm).sum() for leaf in leaves[:3])
        losses["regularization"] = loss.regularization_coef * powers
    gradients = torch.autograd.grad(losses["loss"] + losses.get("regularization", 0), leaves)
    blocks = [(*read, gradient.numpy()) for read, gradient in zip(reads, gradients, strict=True)]
    return {name: value.item() for name, value in losses.items()}, blocks


def dense(tables, blocks):
    gradients = {name: np.zeros(table.shape) for name, table in tables.items()}
    for name, ids, rows in blocks:
        np.add.at(gradients[name], ids, rows)
    return gradients


def adagrad(tables, states, blocks, lr):
    for name, ids, gradients in blocks:
        np.add.at(states[name], ids, (gradients**2).mean(axis=1))
        for row, gradient in zip(ids, gradients, strict=True):
            tables[name][row] -= lr * gradient / (math.sqrt(states[name][row]) + 1e-10)


def all_scores(model, tables, triple, side):
    """The score of every entity in place of the triple's `side`."""
    head, relation, tail = triple
    entities = torch.tensor(tables["entities"]).double()
    rest = [torch.tensor(table[relation]).double() for table in list(tables.values())[1:]]
    h, t = (entities[head], entities) if side == "tail" else (entities, entities[tail])
    return score(model, h, rest[0], t, *rest[1:]).numpy()


def ranks(model, tables, triples, known):
    """(2, n): each tail's rank, then each head's. Ties count against the true triple."""
    known = {tuple(triple) for triple in known.tolist()}
    result = np.ones((2, len(triples)), int)
    for i, (h, r, t) in enumerate(triples.tolist()):
        for row, (side, true) in enumerate([("tail", t), ("head", h)]):
            scores = all_scores(model, tables, (h, r, t), side)
            for e, value in enumerate(scores):
                rival = (h, r, e) if side == "tail" else (e, r, t)
                result[row, i] += e != true and rival not in known and value >= scores[true]
    return result
