import time


def sleep(milliseconds):
    time.sleep(milliseconds / 1000)
    return {"status": "passed", "detail": "slept"}
