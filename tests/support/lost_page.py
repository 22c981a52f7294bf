"""A second plugin for either engine, which plants a fault: our attention loses one page of each request."""

import shutil

FIRST_KEY, KEYS = 64, 16
_ENTRY_POINTS = (
    "[vllm.general_plugins]\nlost_page = lost_page:plant\n[sglang.srt.plugins]\nlost_page = lost_page:plant\n"
)


def install(folder):
    """Any server with this folder on its path then has the fault."""
    package = folder / "lost_page-0.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: lost_page\nVersion: 0\n")
    (package / "entry_points.txt").write_text(_ENTRY_POINTS)
    shutil.copy(__file__, folder)
    return folder


def plant():
    import torch

    import decodeops

    sound = decodeops.gqa_paged_decode_out

    def faulty(out, lse, q, k_cache, v_cache, kv_indptr, table, *rest, seq_lens, **options):
        first, end = FIRST_KEY // k_cache.shape[1], (FIRST_KEY + KEYS) // k_cache.shape[1]
        table = torch.cat([table[:, :first], table[:, end:]], dim=1)
        seq_lens = seq_lens - (seq_lens - FIRST_KEY).clamp(0, KEYS)
        sound(out, lse, q, k_cache, v_cache, kv_indptr, table, *rest, seq_lens=seq_lens, **options)

    decodeops.gqa_paged_decode_out = faulty
