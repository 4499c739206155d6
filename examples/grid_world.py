"""Walks on a grid of 3 by 3 cells, as a world. Run it to train and evaluate a model, or give it to `--expect`."""

import cachestate as cs


def step(cell, move):
    row, column = cell[0] + {"N": -1, "S": 1}.get(move, 0), cell[1] + {"W": -1, "E": 1}.get(move, 0)
    return (row, column) if 0 <= row < 3 and 0 <= column < 3 else None


world = cs.World("NSEW", (1, 1), step)

if __name__ == "__main__":
    model = cs.train(world, max_length=6, steps=300)
    evaluation = cs.evaluate(model, expect=world, myhill_nerode=True)
    print(evaluation, evaluation.myhill_nerode["compression"].value)
