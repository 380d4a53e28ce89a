import asyncio
import logging

import procrastinate
from common import URL, ticks

logging.disable()
app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=URL))


@app.task(name="pay", queue="payroll")
async def pay(employee, amount): ...


@app.task(name="fail", retry=1)
async def fail():
    raise ValueError("no funds")


@app.task(name="tick")
async def tick(n): ...


@app.periodic(cron="* * * * *")
@app.task(name="member")
async def member(timestamp): ...


async def until_idle():
    jobs = app.job_manager.list_jobs_async
    while [job for job in await jobs() if job.status in ("todo", "doing")] or not await jobs(task="member"):
        await asyncio.sleep(0.02)


async def main():
    async with app.open_async():
        await app.schema_manager.apply_schema_async()
        await app.job_manager.cancel_job_by_id_async(await fail.configure(schedule_in={"days": 1}).defer_async())
        await pay.configure(lock="payroll").defer_async(employee=7, amount="1.50")
        await fail.defer_async()
        worker = asyncio.create_task(
            app.run_worker_async(install_signal_handlers=False, fetch_job_polling_interval=0.05)
        )
        await until_idle()
        for number in ticks():
            await tick.defer_async(n=number)
            await until_idle()
        assert not worker.done()
        worker.cancel()
        await asyncio.wait([worker])


asyncio.run(main())
