"""The published definitions, one triple at a time in float64. Nothing comes from the package."""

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
        case (
            "QuatE"
        ):  # a quaternion is two complex numbers: a + bi + cj + dk = (a + bi) + (c + di)j
            (h1, h2), (r1, r2), (t1, t2) = ([*map(_complex, x.chunk(2, -1))] for x in (h, r, t))
            turned = h1 * r1 - h2 * r2.conj(), h1 * r2 + h2 * r1.conj()
            inner = (turned[0] * t1.conj() + turned[1] * t2.conj()).real
            return (inner / torch.hypot(r1.abs(), r2.abs())).sum(-1)
        case "PairRE":
            (of_head, of_tail), (h, t) = r.chunk(2, -1), (x / x.norm(2, -1, True) for x in (h, t))
            return gamma - (h * of_head - t * of_tail).norm(1, -1)
        case "SimplE":
            (h1, h2), (r1, r2), (t1, t2) = (x.chunk(2, -1) for x in (h, r, t))
            return ((h1 * r1 * t2 + t1 * r2 * h2).sum(-1) / 2).clamp(-20, 20)


def module_query(name, state, h, r, training):
    """TuckER's or ConvE's, for a batch (n, d), without dropout. Training changes the `state`."""

    def normalised(x, layer):
        names = "running_mean", "running_var", "weight", "bias"
        return torch.nn.functional.batch_norm(x, *(state[f"{layer}.{n}"] for n in names), training)

    if name == "TuckER":
        product = torch.einsum("rij,nr,ni->nj", state["core"], r, normalised(h, "before"))
        return normalised(product, "after")
    image = torch.cat([x.reshape(len(h), 1, 2, -1) for x in (h[:, :-1], r)], 2)
    x = torch.nn.functional.conv2d(normalised(image, "of_image"), state["convolution.weight"])
    x = normalised(x, "of_features").relu().permute(0, 2, 3, 1).flatten(1)
    x = normalised(x @ state["linear.weight"].T, "of_query").relu()
    return torch.cat([x, torch.ones(len(h), 1)], 1)  # which meets the entity's bias


def likeness(measure, x, y):
    return {
        "cosine": x @ y / math.sqrt(x @ x * (y @ y)),
        "dot": x @ y,
        "l1": -sum(abs(x - y)),
        "l2": -math.dist(x, y),
        "ext_jaccard": x @ y / (x @ x + y @ y - x @ y),
    }[measure]


def _loss(settings, x):
    return (settings.margin - x).relu() if settings.hinge else torch.logaddexp(-x, x * 0)


def _squared_query(model, end, r, is_head):
    """The squared norm of a score's gradient in its other end."""
    other = torch.zeros_like(end, requires_grad=True)
    value = score(model, end, r, other) if is_head else score(model, other, r, end)
    return torch.autograd.grad(value, other, create_graph=True)[0].square().sum()


def _triple_penalty(settings, h, r, t):
    model, kind = settings.model, settings.loss.regularizer
    if kind == "N3":
        rows = [_complex(x) if model.model_name == "ComplEx" else x for x in (h, r, t)]
        return sum(x.abs().pow(3).sum() for x in rows)
    a, b = (1, 1) if model.model_name == "RESCAL" else (0.5, 1.5)
    queries = _squared_query(model, h, r, True) + _squared_query(model, t, r, False)
    return a * (h @ h + t @ t) + b * queries


def step(settings, tables, batch):
    """The losses, and row-wise Adagrad's blocks as (table, ids, a gradient for each id)."""
    model, loss, m, size = settings.model, settings.loss, settings.batch.chunk, len(batch.anchors)
    side, ids, count = batch.side, batch.relations, len(tables["relations"])
    if model.inverse_relations and side == "head":
        side, ids = "tail", ids + count // 2
    distinct, places = np.unique([batch.anchors, batch.answers], return_inverse=True)
    reads = [("entities", distinct), ("entities", batch.negatives.ravel()), ("relations", ids)]
    reads += [("projections", ids)] * 2 * ("projections" in tables)
    reads += [("relations", np.arange(count))] * bool(loss.relation_prediction)
    leaves = [torch.tensor(tables[name][ids]).double().requires_grad_() for name, ids in reads]
    positives, negatives, relations = leaves[:3]
    projections = leaves[3:] if "projections" in tables else []
    anchors, answers = positives[places.reshape(2, -1)]
    negatives = negatives.unflatten(0, batch.negatives.shape) if len(negatives) else None

    def ends(i, candidates):
        return (anchors[i], candidates) if side == "tail" else (candidates, anchors[i])

    def f(i, candidates, which):
        h, t = ends(i, candidates)
        return score(model, h, relations[i], t, *(p[i] for p in projections[which:][:1]))

    pos = neg = relation_loss = penalty = 0
    for i in range(size):
        chunk = list(range(i - i % m, i - i % m + m)) * settings.batch.neg_deg_sample
        sampled = [] if negatives is None else [negatives[i // m]]
        true, false = f(i, answers[i], 0), f(i, torch.cat([answers[chunk], *sampled]), 1)
        weight, (h, t) = float(batch.weights[i]) / size, ends(i, answers[i])
        if loss.regularizer != "Lp":
            penalty = penalty + _triple_penalty(settings, h, relations[i], t) / size
        if loss.relation_prediction:
            surprise = -score(model, h, leaves[-1], t).log_softmax(0)[ids[i]]
            relation_loss = relation_loss + loss.relation_prediction * weight * surprise
        admitted, admits_anchor = np.ones(len(false), bool), True
        if batch.takes is not None:
            admitted, admits_anchor = batch.takes[i, batch.types[i // m]], batch.takes[i, -1]
        if loss.softmax:
            names = np.concatenate([batch.answers[chunk], batch.negatives[i // m]])
            others = ~np.isin(names, [batch.anchors[i], batch.answers[i]]) & admitted
            total = true.exp() + (false + torch.tensor(batch.logq[i // m]))[others].exp().sum()
            if batch.anchors[i] != batch.answers[i] and admits_anchor:
                total = total + f(i, anchors[i], 0).exp()
            pos = neg = neg + weight * (total.log() - true)
            continue
        false = false[[j for j in np.flatnonzero(admitted) if not (chunk and j == i % m)]]
        if loss.pairwise:
            pos = neg = neg + weight * _loss(loss, true - false).sum() / max(1, len(false))
            continue
        shares = 1 / max(1, len(false))
        if loss.neg_adversarial_sampling:
            shares = (loss.adversarial_temperature * false.detach()).softmax(0)
        pos = pos + weight * _loss(loss, true)
        neg = neg + weight * (shares * _loss(loss, -false)).sum()

    losses = {"loss": (pos + neg) / 2}
    if loss.regularizer == "Lp" and loss.regularization_norm:
        penalty = sum(leaf.abs().pow(loss.regularization_norm).sum() for leaf in leaves[:3])
    if loss.regularization_coef and torch.is_tensor(penalty):
        losses["regularization"] = loss.regularization_coef * penalty
    if loss.relation_prediction:
        losses["relation_loss"] = relation_loss
    gradients = torch.autograd.grad(sum(losses.values()), leaves, materialize_grads=True)
    if not (loss.pairwise or loss.softmax):
        losses |= {"pos_loss": pos, "neg_loss": neg}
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
    if model.inverse_relations and side == "head":
        head, relation, side = tail, relation + len(tables["relations"]) // 2, "tail"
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
