"""A tiny encoder, and a graph whose links follow from its texts."""

import numpy as np
import torch

PAIRS, WIDTH = 16, 32
WORDS = [
    *(f"{kind}{k}" for kind in ("colour", "shape") for k in range(PAIRS)),
    "key",
    "lock",
    "opens",
    "like",
]


def make_encoder(folder, width=WIDTH, words=WORDS):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    tokenizer = transformers.BertTokenizer(vocab={word: k for k, word in enumerate(words)})
    config = transformers.BertConfig(
        vocab_size=len(words),
        hidden_size=width,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=48,
        max_position_embeddings=80,
    )
    with torch.random.fork_rng(()):
        torch.manual_seed(0)
        transformers.BertModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_graph(folder, is_shuffled=False):
    """A key opens the lock of its colour and shape. Training lacks a sixth of the pairs."""
    random = np.random.default_rng(0)
    kinds = [(colour, shape) for colour in range(PAIRS) for shape in range(PAIRS)]
    kinds = [kinds[k] for k in random.permutation(len(kinds))]
    texts = {
        f"{thing}_{c}_{s}": f"{thing} colour{c} shape{s}"
        for c, s in kinds
        for thing in ("key", "lock")
    }
    if is_shuffled:
        texts = dict(zip(texts, random.permutation([*texts.values()]), strict=True))
    opens = [f"key_{c}_{s}\topens\tlock_{c}_{s}\n" for c, s in kinds]
    seen = kinds[40:]
    likes = [
        f"key_{c}_{s}\tlike\tkey_{d}_{t}\n"
        for c, s in seen
        for d, t in seen
        if c == d and 0 < t - s < 5
    ]
    likes = [*random.permutation(likes)]
    splits = {
        "train": opens[40:] + likes[120:],
        "valid": opens[30:40] + likes[:120],
        "test": opens[:30],
    }
    folder.mkdir(exist_ok=True)
    for split, lines in splits.items():
        (folder / f"{split}.tsv").write_text("".join(lines))
    (folder / "entity_text.tsv").write_text("".join(f"{k}\t{v}\n" for k, v in texts.items()))
    (folder / "relation_text.tsv").write_text("opens\topens lock\nlike\tlike key\n")
    return folder


def tables_in(run):
    return {path.stem: np.load(path) for path in (run / "model").glob("*.npy")}


def gelu(values):
    return torch.nn.functional.gelu(values, approximate="tanh")


def oracle_vector(tables, features):
    """Of an entity as a candidate. These take one at a time, in float64."""
    layers = tables["text_layers"].double().split(len(features))
    vector = features + layers[3] @ gelu(layers[0].T @ features + layers[5][0])
    return vector / vector.norm()


def oracle_query(tables, features, relation, is_turned):
    """Its vector, and what its own entity gets on top."""
    width, predicates = len(features), tables["text_phrases"].double()
    layers = tables["text_layers"].double().split(width)
    film = tables["text_relations"].double()[relation + len(predicates) * is_turned]
    gate, bias, hidden_gate, hidden_bias, loop = film.split([width, width, 512, 512, 1])
    hidden = (layers[1].T @ features) * (1 + hidden_gate) + hidden_bias
    hidden = hidden + layers[2].T @ predicates[relation] * (-1) ** is_turned
    vector = features * (1 + gate) + bias + layers[4] @ gelu(hidden)
    scale = tables["text_scale"].double().exp()[0, 0]
    return scale * vector / vector.norm(), scale * loop[0]
