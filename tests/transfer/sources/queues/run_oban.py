import asyncio

from common import URL, ticks
from oban import Cancel, Oban, worker
from oban.schema import install


@worker(queue="payroll", tags=["monthly", "a, b"])
class pay:
    async def process(self, job): ...


@worker(max_attempts=2)
class fail:
    async def process(self, job):
        if job.args:
            return Cancel("not needed")
        raise ValueError("no funds")

    def backoff(self, job):
        return 0


@worker()
class tick:
    async def process(self, job): ...


async def until_idle(pool):
    query = "SELECT 1 FROM oban_jobs WHERE state NOT IN ('completed', 'cancelled', 'discarded')"
    while True:
        async with pool.connection() as connection:
            if not await (await connection.execute(query)).fetchall():
                return
        await asyncio.sleep(0.02)


async def main():
    pool = await Oban.create_pool(URL)
    await install(pool)
    async with Oban(pool=pool, queues={"default": 2, "payroll": 1}, stager={"interval": 0.1}):
        await pay.enqueue({"employee": 7, "amount": "1.50"})
        await fail.enqueue({})
        await fail.enqueue({"cancel": True})
        await until_idle(pool)
        for number in ticks():
            await tick.enqueue({"n": number})
            await until_idle(pool)
    await pool.close()


asyncio.run(main())
