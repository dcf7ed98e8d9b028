"""Excel stores a date or a time as a serial number: days since the workbook's epoch."""

import datetime

EPOCH_1900 = datetime.datetime(1899, 12, 30)
EPOCH_1904 = datetime.datetime(1904, 1, 1)
DAY = datetime.timedelta(days=1)
# Excel counts a 29 February 1900, which never was, so the serial numbers before it are one too low.
_FALSE_LEAP_DAY = 60

Moment = datetime.date | datetime.time | datetime.timedelta


def to_datetime(elapsed: datetime.timedelta, epoch: datetime.datetime) -> datetime.datetime:
    """Returns the moment that Excel shows for a serial number of `elapsed`."""
    if epoch == EPOCH_1900 and 0 < elapsed.days < _FALSE_LEAP_DAY:
        elapsed += DAY
    return epoch + elapsed


def to_serial(moment: Moment, epoch: datetime.datetime) -> float:
    """Returns the serial number that Excel stores for a date, a time or a duration."""
    if isinstance(moment, datetime.timedelta):
        return moment / DAY
    if isinstance(moment, datetime.time):
        return (datetime.datetime.combine(epoch, moment) - epoch) / DAY
    if not isinstance(moment, datetime.datetime):
        moment = datetime.datetime.combine(moment, datetime.time())
    elapsed = moment - epoch
    if epoch == EPOCH_1900 and 1 < elapsed.days <= _FALSE_LEAP_DAY:
        elapsed -= DAY
    return elapsed / DAY
