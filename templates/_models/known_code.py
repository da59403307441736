"""The source of transformers that the models' tests have passed on. Any other is probed."""

import functools
import hashlib
import inspect
import sys

# What a model's own file leans on, in how it caches and masks.
SHARED_MODULES = ("transformers.cache_utils", "transformers.masking_utils")

# From `tools/known_code.py`.
_DIGESTS = """
0044374e02 0085b84c42 0154999035 02808a3d43 02bcf91b6b 054d03b42e 05b47b5efe 06329ebe67
08ed37bdae 0a6f38401c 0c0b3b6038 0d555278e1 0d70cb1366 0e14a86d2b 0edc99c537 0fcdfce4df
104412b14e 1112e10e70 115b171c75 11edf29a20 1240591e16 1399f0fb40 14483b9279 14a088045d
14a5c87f0b 17587d19c4 188d871e9b 18c1d771bf 195dc9271c 19ad7dd29e 1dbe65df59 1e0af92900
1ece517fa6 20da58f265 23deae1882 244d1dc73f 2625e5eb53 2696048e0b 26a80ba7f7 26e42c77b1
28bd35c2b5 2b353b625d 2c62b0bd09 2d2a526dff 2d2dfa4bb2 329f7a73ca 34a41e284d 350baf07b8
37fdf8ab17 39c41e9748 3bcc17fd3d 3c2adff8c2 3d198452f2 3e8fbad70a 3f6e33bd5b 3ff88c7e79
40a3b709c9 413f5455a7 43489108ff 442788dac8 4566455d85 4745417bda 4b6e46d368 4c7670cbea
4d298d2eec 4d6e908b2b 4d8d90f9b8 4daaa44e72 4fa9b6322c 508b3263bb 50dd71478c 5634d2175d
5842314e61 58540620e2 5bd92c5bed 5c381cf65b 5c839d75f2 5d8ab365c5 5deab2bac7 5eddaeaaf4
60b4300e30 60c4899d03 61c9c86bf9 6340a0ed2d 6359552077 63dd93195e 645a8482e2 649975f193
66480b35ff 67617671a0 67620443a8 681e99723e 6859cd5a24 6a26b47241 6b52477fbc 6c66d12225
6c9630f7de 6e28c85bbe 6eea3f4b14 6efc163a8d 6f1a3e43ea 6f4ae14fdd 71424d11ef 71c72f4584
744b08d2b5 75302682ce 764fddc818 786ed1563a 78dac98aea 78f6b2f2fb 79aacefa8f 7ad9e3d39b
7b1ca5fca0 7c8c555a6c 7d2bda5b0d 7f4f708a25 7f56124f03 81fbca36f8 83e81212f2 844f4cea0f
846e26bba0 86ed51213a 882fbd9aa8 898502cada 89dfca35fe 8ce748b06e 8deb12f970 8e98228304
8f0a2bf375 8f1dcd3b91 8fc30882bf 92a7f2bdce 93105af42e 949f04f63b 9749a83e66 9a5982293e
9dd5276f2e 9e21c9b63b 9eb3413a4a 9eda743d4a 9ef64f3fca 9f15621aa3 9fef160b81 a102b0d9e6
a1962984c1 a2857338f1 a2868dadea a2c8d2ed27 a3987d884c a461619a31 a592aec398 a5be4e5f5f
a5bf645ec4 a5fb2765f7 a7155c4e06 a819f5380a a959448e6c a95e37112e aafe4b5764 abdb6a817a
ac9ac7f72b acf07ef7c8 ad7572461b ae53d2c9ae b2b7d6dfd6 b5f9fb3b0b b6059c8022 b6944c6265
b745769123 b89450c020 b9b03101cc ba4313d46f bb7b08e4c4 bb9f0972f5 bd5a543704 bdf1c7b74d
bef6d54a50 bf3534613c c0016e4cbf c07ce86c71 c1217d5e69 c207980566 c2f1cd96ae c2f9df1280
c6415c548d c732c0543a c75f0d55b8 c7667d8a46 c7c19a25ad c8c217e4cb ca9bf6b24b cabbd9e034
cde3ae9ef4 cdefbf0c31 ce906fe0ff d166b09d65 d17db87706 d45dbe5d39 d463f7c80c d5a566e55b
d69811acd3 d70c16c67a da38c4197e db31264ddb db8e363633 dcb9486df5 dd518ce36d dec0a3b157
df6a034a7a dfdbc32d5b e013603f34 e0399c7048 e20a1e5b19 e21aefca57 e44f220805 e7b74c697f
e931e4b210 e9590d0d1a ea420c34da eb4eb94487 ecb0680483 ece41ee479 ed301ddf73 eeb1cf2824
f198ec6592 f28e766c60 f31037517c f32cd44644 f47ac08aa3 f51b3a0cb6 f61baa073f f649202f36
f64bc71de1 f6d03b3a2f f6ff1b47f9 f728ecf613 f7443bcfc8 f7fd8e5f5e f9168e36d8 f9718d27dc
fb95e4d41d fbc02a307f fc28f6841a fd9ab06a09 fdc67ad131 fde60d0850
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
