from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jobkit_core import InvalidSchedule, Recurring
from jobkit_core.model.cron import next_tick
from tests.support.kits import Task


def ticks(cron, zone, start, count):
    schedule, instant = Recurring("id", Task(), cron=cron, timezone=zone), start
    return [instant := schedule.next_after(instant) for _ in range(count)]


def local_ticks(cron, zone, start, count):
    found = ticks(cron, zone, datetime.fromisoformat(start), count)
    return [tick.astimezone(ZoneInfo(zone)).strftime("%d %H:%M%z") for tick in found]


def test_a_daily_time_in_the_spring_gap_fires_once_when_the_gap_ends():
    assert local_ticks("30 2 * * *", "Europe/Berlin", "2027-03-27T00:00+01:00", 3) == [
        "27 02:30+0100",
        "28 03:00+0200",
        "29 02:30+0200",
    ]


def test_a_daily_time_in_the_repeated_autumn_hour_fires_once():
    assert local_ticks("30 2 * * *", "Europe/Berlin", "2027-10-30T00:00+02:00", 3) == [
        "30 02:30+0200",
        "31 02:30+0200",
        "01 02:30+0100",
    ]
    assert local_ticks("30 2 * * *", "Europe/Berlin", "2027-10-31T02:10+01:00", 1) == ["01 02:30+0100"]


@pytest.mark.parametrize("cron", ["30 * * * *", "30 2-3 * * *", "30 0/1 * * *"])
def test_an_interval_fires_in_both_passes_of_the_repeated_hour(cron):
    assert local_ticks(cron, "Europe/Berlin", "2027-10-31T02:00+02:00", 3) == [
        "31 02:30+0200",
        "31 02:30+0100",
        "31 03:30+0100",
    ]


def test_ticks_inside_a_gap_merge_into_one():
    assert local_ticks("*/20 * * * *", "Europe/Berlin", "2027-03-28T01:30+01:00", 3) == [
        "28 01:40+0100",
        "28 03:00+0200",
        "28 03:20+0200",
    ]


@pytest.mark.parametrize(
    ("cron", "expected"),
    [
        ("15 0 12 * * *", "2027-02-01T12:00:15"),
        ("0 0 L * ?", "2027-02-28T00:00:00"),
        ("0 0 6W * *", "2027-02-05T00:00:00"),
        ("0 0 * * TUE#2", "2027-02-09T00:00:00"),
        ("0 0 29 2 *", "2028-02-29T00:00:00"),
        ("@Monthly", "2027-03-01T00:00:00"),
        (" 0\t9  *  mar, apr   mon-fri\n", "2027-03-01T09:00:00"),
    ],
)
def test_the_dialect_and_loose_typing(cron, expected):
    assert ticks(cron, "utc", datetime(2027, 2, 1, tzinfo=UTC), 1) == [datetime.fromisoformat(f"{expected}Z")]


@pytest.mark.parametrize(
    ("days", "expected"),
    [
        ("9-9 * *", "01-09 02-09 03-09"),
        ("1 feb-2 *", "02-01 02-01 02-01"),
        ("* * fri-5", "01-08 01-15 01-22"),
        ("* * 7-0", "01-03 01-10 01-17"),
        ("* * 0-7", "01-02 01-03 01-04"),
        ("* * sat-mon", "01-02 01-03 01-04 01-09"),
        ("* * 5/2", "01-03 01-08 01-10"),
        ("* * Tuesday,THURS", "01-05 01-07 01-12"),
        ("30-3/2 * *", "01-03 01-30 02-01 02-03 03-01"),
        ("1 nov-mar/2 *", "03-01 11-01 01-01"),
        ("15,L * *", "01-15 01-31 02-15 02-28"),
        ("30-L * *", "01-30 01-31 03-30"),
        ("L-2 * *", "01-29 02-26 03-29"),
        ("L-30 * *", "03-01 05-01 07-01"),
        ("LW * *", "01-29 02-26 03-31"),
        ("L-1W * *", "01-29 02-26 03-30"),
        ("1W 5,8 *", "05-03 08-02"),
        ("W6 * *", "01-06 02-05 03-05"),
        ("31W * *", "01-29 03-31 05-31"),
        ("* * 5L", "01-29 02-26 03-26 04-30"),
        ("* * FRIL", "01-29 02-26"),
        ("* * L5", "01-29 02-26"),
        ("? ? 7#5", "01-31 05-30"),
        ("* * 1#1,3#2", "01-04 01-13 02-01"),
        ("13 * 5", "01-08 01-13 01-15"),
        ("31 2 mon", "02-01 02-08"),
        ("*/2 * mon", "01-11 01-25 02-01"),
        ("13 * 5#2", "08-13 10-13"),
        ("15W * mon", "02-15 03-15 08-16"),
    ],
)
def test_an_expression_fires_on_the_days_that_it_names(days, expected):
    found = ticks(f"0 0 {days}", "UTC", datetime(2027, 1, 1, tzinfo=UTC), len(expected.split()))
    assert " ".join(tick.strftime("%m-%d") for tick in found) == expected


@pytest.mark.parametrize(
    ("cron", "expected"),
    [
        ("0 9-9 * * *", ["01 09:00:00", "02 09:00:00"]),
        ("5-5/2 22-1 * * *", ["01 00:05:00", "01 01:05:00", "01 22:05:00"]),
        ("*/90 ? * * *", ["01 01:00:00", "01 02:00:00"]),
        ("@every_second", ["01 00:00:01", "01 00:00:02"]),
        ("@every_minute", ["01 00:01:00", "01 00:02:00"]),
    ],
)
def test_an_expression_fires_at_the_times_that_it_names(cron, expected):
    found = ticks(cron, "UTC", datetime(2027, 1, 1, tzinfo=UTC), len(expected))
    assert [tick.strftime("%d %H:%M:%S") for tick in found] == expected


def test_the_rarest_day_is_found_across_a_century_without_a_leap_day():
    assert ticks("0 0 29 2 0#5", "UTC", datetime(2088, 3, 1, tzinfo=UTC), 1) == [datetime(2128, 2, 29, tzinfo=UTC)]


def test_a_stored_expression_whose_days_never_occur_is_never_due():
    assert next_tick("0 0 31W 4 *", "UTC", datetime(2027, 1, 1, tzinfo=UTC)).year == 2200


def test_every_counts_from_the_instant():
    start = datetime(2027, 2, 1, tzinfo=UTC)
    assert Recurring("id", Task(), every=timedelta(minutes=90)).next_after(start) == start + timedelta(minutes=90)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cron": "0 0 30 2 *"}, "never occur"),
        ({"cron": "61 * * * *"}, "'61' in the minute field is out of range"),
        ({"cron": "0 9-24 * * *"}, "'24' in the hour field"),
        ({"cron": "*/0 * * * *"}, "minute field has a step of zero"),
        ({"cron": "0 1,,2 * * *"}, "'' in the hour field"),
        ({"cron": "0 0 1-5W * *"}, "'5w' in the day-of-month field"),
        ({"cron": "0 0 L-31 * *"}, "'l-31' in the day-of-month field"),
        ({"cron": "0 0 * mon *"}, "'mon' in the month field"),
        ({"cron": "0 0 * * 5#6"}, "'5#6' in the day-of-week field"),
        ({"cron": "0 0 * * L"}, "'l' in the day-of-week field"),
        ({"cron": "0~30 * * * *"}, "random"),
        ({"cron": "@reboot"}, "'@reboot' is not one of"),
        ({"cron": "* * *"}, "3 fields"),
        ({"cron": "0 0 0 1 1 * 2020"}, "7 fields"),
        ({"cron": "R * * * *"}, "random"),
        ({"cron": "@sometimes"}, "@sometimes"),
        ({"cron": "@daily", "timezone": "Mars/Olympus"}, "Mars/Olympus"),
        ({"cron": "@daily", "misfire": "twice"}, "misfire"),
        ({"cron": "@daily", "every": 5}, "either cron or every"),
        ({}, "either cron or every"),
        ({"every": 0}, "above zero"),
    ],
)
def test_a_bad_schedule_is_refused_with_its_cause(options, cause):
    with pytest.raises(InvalidSchedule, match=cause):
        Recurring("id", Task(), **options)


def test_a_naive_instant_is_refused():
    with pytest.raises(InvalidSchedule, match="naive"):
        Recurring("id", Task(), cron="@daily").next_after(datetime(2027, 1, 1))


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.integers(0, 5), st.lists(st.sampled_from([*"*?,-/#LW0157²", "31", "fri", "dec"]), min_size=1, max_size=5))
def test_any_field_is_refused_or_has_a_tick(index, pieces):
    fields, start = ["*"] * 6, datetime(2027, 1, 1, tzinfo=UTC)
    fields[index] = "".join(pieces)
    try:
        schedule = Recurring("id", Task(), cron=" ".join(fields))
    except InvalidSchedule as error:
        assert "field" in str(error)
    else:
        assert start < schedule.next_after(start) <= start + timedelta(days=365)


CLOCK_CHANGES = [
    ("Europe/London", "2027-03-28T01:00Z"),
    ("Europe/Dublin", "2027-10-31T01:00Z"),
    ("America/Chicago", "2027-11-07T07:00Z"),
    ("America/Havana", "2024-03-10T05:00Z"),
    ("America/Havana", "2024-11-03T05:00Z"),
    ("Australia/Lord_Howe", "2027-04-03T15:00Z"),
    ("Australia/Lord_Howe", "2027-10-02T15:30Z"),
    ("Antarctica/Troll", "2027-10-31T01:00Z"),
    ("Pacific/Apia", "2011-12-30T10:00Z"),
]
changes = st.sampled_from(CLOCK_CHANGES)
seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


@seeded
@given(changes, st.integers(-9000, 9000), st.sampled_from(["*/17 *", "0 */2", "5,35 1-3", "30 2", "0 0", "59 23"]))
def test_the_next_instant_is_always_later_and_does_not_depend_on_where_one_asks_from(change, offset, times):
    zone, at = change
    start = datetime.fromisoformat(at) + timedelta(seconds=offset, microseconds=1)
    found = ticks(f"{times} * * *", zone, start, 8)
    for earlier, later in pairwise([start, *found]):
        assert earlier < later
        assert ticks(f"{times} * * *", zone, earlier + (later - earlier) / 2, 1) == [later]


@seeded
@given(st.sampled_from(CLOCK_CHANGES[:-1]), st.sampled_from([0, 1, 2, 3, 23]), st.integers(0, 59))
def test_a_fixed_time_fires_once_on_each_day(change, hour, minute):
    zone, at = change
    found = ticks(f"{minute} {hour} * * *", zone, datetime.fromisoformat(at) - timedelta(days=2), 5)
    days = [tick.astimezone(ZoneInfo(zone)).toordinal() for tick in found]
    assert days == list(range(days[0], days[0] + 5))
