"""A payroll run with tenants, a failure that is mended, approval and audit. docs/how-to/payroll.md explains it."""

from afterwork import App, ArchivalPolicy, Fail, Limit

app = App("sqlite:///payroll.db")

STAFF = {"acme": range(1, 31), "birch": range(31, 41)}
without_account = {17}


@app.task(name="pay", limit=Limit("tenant:{tenant}", concurrency=2), tags=["employee:{employee}"])
def pay(tenant: str, employee: int) -> str:
    if employee in without_account:
        raise Fail(f"Employee {employee} has no bank account")
    return "paid"


@app.task(name="make_bank_file")
def make_bank_file(month: str) -> str:
    return f"{month}.xml"


@app.task(name="send_to_bank")
def send_to_bank(month: str) -> None:
    print(f"Sent {month} to the bank")


@app.task(name="alert")
def alert(month: str) -> None:
    print(f"Alert: a payment of {month} has failed")


# Enqueue the whole run. It is written when the block ends.
with app.batch("payroll 2027-01") as run:
    for tenant, staff in STAFF.items():
        pay.using(batch=run).enqueue_many({"tenant": tenant, "employee": n} for n in staff)
    bank = make_bank_file.using(after=run).enqueue("2027-01")
    send = send_to_bank.using(after=bank, needs_approval=True).enqueue("2027-01")
    alert.using(after=run, when="failed").enqueue("2027-01")

# A payment fails, so the bank file waits.
app.run_worker(drain=True)

batch = app.batches.get(run)
print(f"{batch.completed} of {batch.total} paid")
for failure in app.batches.failures(run):
    print(failure.error)
print("The bank file waits for", *app.jobs.get(bank.id).waiting_for)

# Mend it.
without_account.clear()
app.jobs.retry_matching(batch=run.id, by="bob")
app.run_worker(drain=True)
print(f"Made {app.jobs.result(bank.id)}; sending waits for", *app.jobs.get(send.id).waiting_for)

# Approve.
app.jobs.approve(send.id, by="ada")
app.run_worker(drain=True)

# Audit.
app.archive.run(policy=ArchivalPolicy(archive_after="0s"))  # workers do this after 30 days

[mended] = app.jobs.find(batch=run.id, tag="employee:17")
print("Employee 17:", *(attempt.outcome for attempt in mended.attempts))
[sent] = app.jobs.find(depends_on=bank.id)
print("Approved by", sent.approved_by)
print("Exported", app.jobs.export("payroll-2027-01.csv", batch=run.id), "payments")
