"""The source of transformers that the models' tests have passed on. Any other is probed."""

import functools
import hashlib
import inspect
import sys

# What a model's own file leans on, in how it caches and masks.
SHARED_MODULES = ("transformers.cache_utils", "transformers.masking_utils")

# From `tools/known_code.py`.
_DIGESTS = """
0044374e02 02bcf91b6b 054d03b42e 05b47b5efe 0a6f38401c 0c0b3b6038 0d555278e1 0d70cb1366
104412b14e 1112e10e70 115b171c75 11edf29a20 1399f0fb40 14483b9279 14a5c87f0b 17587d19c4
18c1d771bf 1dbe65df59 1e0af92900 23deae1882 2625e5eb53 2696048e0b 26a80ba7f7 34a41e284d
350baf07b8 39c41e9748 3d198452f2 3f6e33bd5b 3ff88c7e79 413f5455a7 43489108ff 442788dac8
4566455d85 4745417bda 4b6e46d368 4c7670cbea 4d298d2eec 4d6e908b2b 4d8d90f9b8 4fa9b6322c
508b3263bb 50dd71478c 5634d2175d 5bd92c5bed 5c381cf65b 5c839d75f2 5d8ab365c5 5deab2bac7
61c9c86bf9 6340a0ed2d 6359552077 63dd93195e 645a8482e2 66480b35ff 67620443a8 6859cd5a24
6a26b47241 6b52477fbc 6c9630f7de 6e28c85bbe 6eea3f4b14 6f1a3e43ea 71424d11ef 71c72f4584
744b08d2b5 764fddc818 786ed1563a 79aacefa8f 7ad9e3d39b 7b1ca5fca0 7d2bda5b0d 7f4f708a25
7f56124f03 81fbca36f8 83e81212f2 844f4cea0f 86ed51213a 882fbd9aa8 898502cada 89dfca35fe
8ce748b06e 8deb12f970 8f1dcd3b91 8fc30882bf 93105af42e 949f04f63b 9a5982293e 9eda743d4a
9f15621aa3 9fef160b81 a2857338f1 a2868dadea a2c8d2ed27 a3987d884c a592aec398 a5be4e5f5f
a5bf645ec4 a5fb2765f7 a95e37112e acf07ef7c8 ad7572461b b2b7d6dfd6 b6059c8022 b745769123
b89450c020 b9b03101cc ba4313d46f bb7b08e4c4 bb9f0972f5 bef6d54a50 bf3534613c c0016e4cbf
c1217d5e69 c2f1cd96ae c6415c548d c75f0d55b8 c7c19a25ad c8c217e4cb ca9bf6b24b cabbd9e034
cde3ae9ef4 cdefbf0c31 d166b09d65 d70c16c67a da38c4197e dcb9486df5 dd518ce36d df6a034a7a
dfdbc32d5b e013603f34 e0399c7048 e20a1e5b19 e21aefca57 e44f220805 e931e4b210 e9590d0d1a
ea420c34da ecb0680483 ed301ddf73 f198ec6592 f28e766c60 f31037517c f32cd44644 f51b3a0cb6
f649202f36 f64bc71de1 f6ff1b47f9 f7443bcfc8 f7fd8e5f5e f9168e36d8 f9718d27dc fb95e4d41d
fbc02a307f fc28f6841a fdc67ad131
"""


def digest(*sources: str) -> str:
    return hashlib.sha256("".join(sources).encode()).hexdigest()[:10]


@functools.cache
def is_known(module: str) -> bool:
    try:
        modules = [sys.modules[it] for it in (module, *SHARED_MODULES)]
        return digest(*map(inspect.getsource, modules)) in _DIGESTS.split()
    except (KeyError, OSError, TypeError):  # there is no source
        return False
