"""Writes drugs.csv, the tutorial's invented graph. A drug treats the diseases of its pathway."""

import csv
import random

random.seed(0)
PATHWAYS, GENES, DRUGS, DISEASES = 30, 300, 300, 150


def of_pathway(kind: str, count: int, member: int, wanted: int) -> list[str]:
    numbers = random.sample(range(member % PATHWAYS, count, PATHWAYS), wanted)
    return [f"{kind}::{number}" for number in numbers]


with open("drugs.csv", "w", newline="") as file:
    rows = csv.writer(file)
    rows.writerow(["source", "relation", "target"])
    for drug in range(DRUGS):
        name = f"Drug::{drug}"
        genes = [*of_pathway("Gene", GENES, drug, 4), f"Gene::{random.randrange(GENES)}"]
        rows.writerows([name, "binds", gene] for gene in dict.fromkeys(genes))
        for disease in of_pathway("Disease", DISEASES, drug, random.randint(2, 4)):
            rows.writerow([name, random.choice(["treats"] * 5 + ["palliates"]), disease])
    for disease in range(DISEASES):
        genes = of_pathway("Gene", GENES, disease, 5)
        rows.writerows([f"Disease::{disease}", "involves", gene] for gene in genes)
    for gene in range(GENES):
        rows.writerow([f"Gene::{gene}", "part_of", f"Pathway::{gene % PATHWAYS}"])
