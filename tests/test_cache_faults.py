"""Bad lengths and page ids raise on the CPU, and spoil only their own sequence on the GPU."""

import pytest
import torch

from cache_cases import CacheCase
from mask_cases import Draw, window
from targets import EACH_DEVICE, GENERAL, ONE_GPU, SM80, on

CAPACITY = 1_024


def spoilt_case(target, name, at, value, q_len=1, append=None, **settings):
    """Sequence 1 of three would just fill its cache, but for one value in the array `name`."""
    added = q_len[1] if append is True else append or 0
    lengths = [70, CAPACITY - added, 300]
    case = CacheCase(target, lengths, q_len, append=append, capacity=CAPACITY, **settings)
    array = case.arguments[name]
    array[at] = len(case.arguments["k_cache"]) if value == "one past the last page" else value
    return case


def bad_length(value, message, **settings):
    return ("cache_lens", 1, value), settings, f"cache_lens: expected lengths {message}"


def bad_page(ordinal, value, **settings):
    return ("block_table", (1, ordinal), value), settings, "block_table: expected "


FULL = "within the cache's capacity of 1024, got "
FAULTS = {
    "full": bad_length(CAPACITY, FULL + "1024 in sequence 1 with 1 to append", append=1),
    "full_contiguous": bad_length(CAPACITY - 2, FULL, q_len=3, append=3, page_size=None),
    "full_packed": bad_length(CAPACITY - 69, FULL, q_len=[1, 70, 2], append=True),
    "too_long": bad_length(CAPACITY + 1, FULL + "1025 in sequence 1$"),
    "largest_length": bad_length(2**31 - 1, FULL, append=1),
    "length_beyond_32_bits": bad_length(2**32 + 5, FULL, index_dtype=torch.int64),
    "negative_length": bad_length(-1, "of at least 0, got -1 in sequence 1", page_size=None),
    "negative_length_with_append": bad_length(-1, "of at least 0", q_len=2, append=2),
    "page_read": bad_page(40, -1),
    "page_read_in_fp8": bad_page(40, -1, fp8=True),
    "page_read_when_batch_invariant": bad_page(0, 2**31 - 1, batch_invariant=True),
    "page_read_with_softcap": bad_page(40, -1, softcap=2.0),
    "page_read_with_append": bad_page(0, "one past the last page", append=1),
    "page_read_by_the_last_queries": bad_page(63, -7, q_len=40),
    "page_id_beyond_32_bits": bad_page(3, 2**32, index_dtype=torch.int64),
    "page_appended": bad_page(63, -1, append=1),
    "last_of_the_pages_appended": bad_page(63, "one past the last page", q_len=40, append=40),
    "page_appended_but_not_seen": bad_page(61, -1, append=40, left=3),
    "page_in_a_window": bad_page(57, -1, q_len=2, left=100),
}


def case_with(target, fault):
    change, settings, message = FAULTS[fault]
    settings = dict(settings)
    if "left" in settings:
        settings |= window(settings.pop("left")).options
    if target.dtype.itemsize > 2:
        settings.pop("fp8", None)
    return spoilt_case(target, *change, **settings), message


@on(EACH_DEVICE)
@pytest.mark.parametrize("fault", FAULTS)
def test_faults_raise_on_the_cpu_or_when_checking(target, monkeypatch, fault):
    if target.on_gpu:
        monkeypatch.setenv("ATTNKIT_CHECK", "1")
    case, message = case_with(target, fault)
    with pytest.raises(ValueError, match=message):
        case.run()
    case.assert_appended([])


@on(ONE_GPU + SM80[:1] + GENERAL[1:])
@pytest.mark.parametrize("fault", FAULTS)
def test_faults_spoil_only_their_sequence_on_the_gpu(target, monkeypatch, fault):
    monkeypatch.delenv("ATTNKIT_CHECK", raising=False)
    case, _ = case_with(target, fault)
    case.check(spoilt=[1])


def assert_refused_or_spoilt(case, monkeypatch, message, spoilt):
    monkeypatch.delenv("ATTNKIT_CHECK", raising=False)
    if case.target.on_gpu:
        case.check(spoilt=spoilt)
    else:
        with pytest.raises(ValueError, match=message):
            case.run()
        case.assert_appended([])


@on(EACH_DEVICE)
def test_a_missing_page_that_only_a_mask_reaches(target, monkeypatch):
    mask = window(20) | Draw(target, 1, 0).first_keys(4)
    case = spoilt_case(target, "block_table", (1, 0), -1, append=1, **mask.options)
    assert_refused_or_spoilt(case, monkeypatch, "block_table: expected", [1])


@on(EACH_DEVICE)
def test_a_sequence_longer_than_its_dense_mask(target, monkeypatch):
    case = CacheCase(target, [98, 99, 20], 2, append=2, **Draw(target, 2, 100).dense(2).options)
    message = (
        r"cache_lens: expected lengths within the 100 keys .*masks\.tree.* got 99 in sequence 1"
    )
    assert_refused_or_spoilt(case, monkeypatch, message, [1])


@on(EACH_DEVICE)
def test_more_queries_than_their_tree_has(target, monkeypatch):
    case = CacheCase(target, [98, 20], [4, 5], append=True, **Draw(target, 4, 0).tree(2).options)
    assert_refused_or_spoilt(
        case, monkeypatch, "cu_seqlens_q: expected sequences within the 4", [1]
    )


@on(EACH_DEVICE)
def test_offsets_beyond_the_queries(target, monkeypatch):
    case = CacheCase(target, [98, 20], [4, 5], append=True)
    case.arguments["cu_seqlens_q"][2] = 10
    assert_refused_or_spoilt(case, monkeypatch, "cu_seqlens_q: expected offsets from 0 to", [1])


@on(ONE_GPU)
@pytest.mark.parametrize("masked", [False, True])
def test_checking_allows_wild_ids_where_nothing_is_seen(target, monkeypatch, masked):
    monkeypatch.setenv("ATTNKIT_CHECK", "1")
    mask = (
        window(40) | Draw(target, 0, 0, packed_tokens=(6,)).first_keys(4) if masked else window(40)
    )
    CacheCase(target, [0, 500, 88, 300], [2, 1, 0, 3], append=True, **mask.options).check()
