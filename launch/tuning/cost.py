from cute_kernels.specs.gemm import Tile
def rank_tiles(gpu, shape, tokens):
    per = tokens*shape.top_k/shape.experts
    t = Tile(tokens=16,channels=64,depth=128) if per<=4 else Tile(tokens=64,channels=128) if per <= 32 else Tile(tokens=128,channels=256,schedule="cooperative")
    return [t],[t]
