"""Random batches, and their attention in float64."""

import itertools

import hiptile
import numpy as np

TOLERANCE = {"bfloat16": 4e-3, "float16": 6e-4, "float32": 1e-5}
# Query and key lengths. The last is long enough to be split, which exercises the split-KV merge.
SEQUENCES = ((5, 5), (0, 9), (3, 0), (40, 77), (1, 3000))


def create_indptr(lengths):
    return np.array([0, *itertools.accumulate(lengths)], np.int32)


class Batch:
    """Sequences on shuffled pages, with NaN in every unused slot.

    Values are exact in 16 bits, and in fp8 if `value_denominator` is 2.
    """

    def __init__(
        self,
        sequences=SEQUENCES,
        head_counts=(4, 2),
        head_dim=64,
        page_size=16,
        page_count=None,
        seed=0,
        value_denominator=32,
    ):
        rng = np.random.default_rng(seed)
        q_lens, self.kv_lens = zip(*sequences, strict=True)
        page_counts = [-(-length // page_size) for length in self.kv_lens]
        page_count = page_count or sum(page_counts) + 1
        self.qo_indptr, self.kv_indptr = (
            create_indptr(q_lens),
            create_indptr(page_counts),
        )
        self.kv_indices = rng.permutation(page_count)[: sum(page_counts)].astype(
            np.int32
        )
        self.kv_last_page_len = np.array(
            [(length - 1) % page_size + 1 for length in self.kv_lens], np.int32
        )
        self.pages = np.split(self.kv_indices, self.kv_indptr[1:-1])
        self.slots = [
            (pages[:, None] * page_size + np.arange(page_size)).ravel()[:length]
            for pages, length in zip(self.pages, self.kv_lens, strict=True)
        ]

        def generate_values(*shape):
            return (
                rng.integers(
                    -2 * value_denominator, 2 * value_denominator + 1, shape
                ).astype(np.float32)
                / value_denominator
            )

        self.q = generate_values(sum(q_lens), head_counts[0], head_dim)
        caches = np.full(
            (2, page_count * page_size, head_counts[1], head_dim), np.nan, np.float32
        )
        used_slots = np.concatenate(self.slots)
        caches[:, used_slots] = generate_values(
            2, len(used_slots), head_counts[1], head_dim
        )
        self.k, self.v = caches.reshape(
            2, page_count, page_size, head_counts[1], head_dim
        )

    def get_qkv(self, convert=np.asarray):
        return convert(self.q), convert(self.k), convert(self.v)

    def get_indices(self, convert=np.asarray):
        table = hiptile.PageTable.csr(
            *map(convert, (self.kv_indptr, self.kv_indices, self.kv_last_page_len))
        )
        return convert(self.qo_indptr), table

    def compute_expected(
        self,
        causal=False,
        window=(None, None),
        kept_tokens=0,
        mask=None,
        batch_invariant=False,
        scale=None,
        soft_cap=None,
        sinks=-np.inf,
        alibi_slopes=0,
        q_scale=1,
        k_scale=1,
        v_scale=1,
    ):
        (_, head_count, head_dim), kv_head_count = self.q.shape, self.k.shape[2]
        left, right = (np.inf if side is None else side for side in window)
        caches = [
            cache
            * np.broadcast_to(np.float64(cache_scale), (len(cache), kv_head_count))[
                :, None, :, None
            ]
            for cache, cache_scale in ((self.k, k_scale), (self.v, v_scale))
        ]
        queries = np.split(self.q * np.reshape(q_scale, (-1, 1)), self.qo_indptr[1:-1])
        all_slopes = np.broadcast_to(alibi_slopes, (len(queries), head_count))
        outs, lses = [], []
        for q, slots, slopes in zip(queries, self.slots, all_slopes, strict=True):
            k, v = (
                cache.reshape(-1, kv_head_count, head_dim)[slots].repeat(
                    head_count // kv_head_count, 1
                )
                for cache in caches
            )
            keys = np.arange(len(k))
            key_offsets = keys - np.arange(len(k) - len(q), len(k))[:, None]
            is_unmasked = ((-left <= key_offsets) | (keys < kept_tokens)) & (
                key_offsets <= (0 if causal else right)
            )
            if mask is not None:
                sequence_mask, mask = np.split(mask, [is_unmasked.size])
                is_unmasked &= sequence_mask.reshape(is_unmasked.shape)
            logits = np.einsum("qhd,khd->qhk", q, k) * (
                head_dim**-0.5 if scale is None else scale
            )
            if soft_cap:
                logits = soft_cap * np.tanh(logits / soft_cap)
            exponentials = (
                np.exp(logits - slopes[:, None] * abs(key_offsets)[:, None])
                * is_unmasked[:, None]
            )
            row_sum = exponentials.sum(2) + np.exp(np.float64(sinks))
            outs.append(
                np.einsum("qhk,khd->qhd", exponentials, v)
                / np.maximum(row_sum, 1e-300)[..., None]
            )
            with np.errstate(divide="ignore"):
                lses.append(np.log(row_sum))
        return np.concatenate(outs), np.concatenate(lses)

    def check(self, out, lse=None, **options):
        """Checks each sequence's results, which may be arrays of any framework."""
        tolerance = TOLERANCE[str(out.dtype).removeprefix("torch.")]
        expected, expected_lse = self.compute_expected(**options)
        out = to_numpy(out)
        assert out.shape == expected.shape
        for start, end in itertools.pairwise(self.qo_indptr):
            error = np.linalg.norm(out[start:end] - expected[start:end])
            assert error <= tolerance * np.linalg.norm(expected[start:end]), (
                start,
                end,
            )
        if lse is not None:
            np.testing.assert_allclose(
                to_numpy(lse), expected_lse, rtol=1e-5, atol=1e-3
            )


def to_numpy(array):
    if hasattr(array, "detach"):
        array = array.detach().cpu().double()
    return np.asarray(array.get() if hasattr(array, "get") else array).astype(float)
