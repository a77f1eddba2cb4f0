"""Works out the part of a model that one rank of a tensor-parallel group holds.

A rank has some heads of each attention, some columns of each MLP and some rows of the vocabulary. It takes
the rows of a matrix that produces those and the columns of one that reads them, so the ranks' results add up.
Each block knows how it is cut.
"""

from dataclasses import replace

from layerline.errors import LayerlineError
from layerline.models.layout import Architecture, Layer
from layerline.models.rank_share import RankShare
from layerline.protocol.model_location import MAX_RANKS


def partition_for_rank(model: Architecture, rank: int, ranks: int) -> Architecture:
    """Returns one rank's part of the model. No part is larger than rank 0's.

    It raises `InvalidSpec`, naming the degrees that would work, if `ranks` does not divide the model.
    """
    if ranks == 1:
        return model
    if why := _obstacle(model, ranks):
        degrees = [str(degree) for degree in range(2, MAX_RANKS + 1) if not _obstacle(model, degree)]
        others = f"these would: {', '.join(degrees)}" if degrees else "no degree above 1 would"
        raise LayerlineError(
            "InvalidSpec", f"a tensor degree of {ranks} does not divide this model, since {why}; {others}"
        )
    share = RankShare(rank, ranks)
    return replace(model, blocks=tuple(_cut(layer, share) for layer in model.blocks), rank=rank, ranks=ranks)


def _obstacle(model: Architecture, ranks: int) -> str | None:
    """Returns why the model cannot be divided among `ranks`, or None if it can."""
    for layer in model.blocks:
        for block in (layer.attention, layer.dense, layer.experts):
            if block and (why := block.obstacle(ranks)):
                return why
    return None


def _cut(layer: Layer, share: RankShare) -> Layer:
    return replace(
        layer,
        attention=layer.attention and layer.attention.for_rank(share),
        dense=layer.dense and layer.dense.for_rank(share),
        experts=layer.experts and layer.experts.for_rank(share),
        ngram_embedding=layer.ngram_embedding and layer.ngram_embedding.for_rank(share),
    )
