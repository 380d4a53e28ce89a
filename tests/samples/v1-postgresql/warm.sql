CREATE FUNCTION public.afterwork_wake() RETURNS trigger
    LANGUAGE plpgsql
    AS $$ BEGIN NOTIFY afterwork; RETURN NULL; END $$;
CREATE TABLE public.afterwork_activity (
    minute bigint NOT NULL,
    queue character varying(100) NOT NULL COLLATE pg_catalog."C",
    outcome character varying(32) NOT NULL COLLATE pg_catalog."C",
    bucket smallint NOT NULL,
    attempts bigint NOT NULL,
    micros bigint NOT NULL
);
CREATE TABLE public.afterwork_bodies (
    id uuid NOT NULL,
    body bytea NOT NULL
);
ALTER TABLE ONLY public.afterwork_bodies ALTER COLUMN body SET STORAGE EXTERNAL;
CREATE TABLE public.afterwork_erased (
    id uuid NOT NULL
);
CREATE TABLE public.afterwork_finished (
    id uuid NOT NULL,
    created_at bigint NOT NULL,
    finished_at bigint NOT NULL,
    queue character varying(100) NOT NULL COLLATE pg_catalog."C",
    status character varying(32) NOT NULL COLLATE pg_catalog."C",
    task character varying(200) NOT NULL COLLATE pg_catalog."C",
    key_id character varying(32) COLLATE pg_catalog."C",
    record bytea NOT NULL
);
DO $$ BEGIN EXECUTE 'ALTER TABLE ONLY public.afterwork_finished ALTER COLUMN record SET COMPRESSION lz4'; EXCEPTION WHEN feature_not_supported OR syntax_error THEN NULL; END $$;
CREATE TABLE public.afterwork_floors (
    queue character varying(100) NOT NULL COLLATE pg_catalog."C",
    keep_at_least bigint NOT NULL
);
CREATE TABLE public.afterwork_garbage (
    id uuid NOT NULL,
    tier character varying(200) NOT NULL COLLATE pg_catalog."C",
    object character varying(1500) NOT NULL COLLATE pg_catalog."C",
    replaces text
);
CREATE TABLE public.afterwork_holds (
    id uuid NOT NULL,
    filter text NOT NULL,
    reason text NOT NULL,
    actor character varying(200) NOT NULL COLLATE pg_catalog."C",
    created_at bigint NOT NULL
);
CREATE TABLE public.afterwork_jobs (
    id uuid NOT NULL,
    turn bigint NOT NULL,
    created_at bigint NOT NULL,
    state smallint NOT NULL,
    queue character varying(100) NOT NULL COLLATE pg_catalog."C",
    task character varying(200) NOT NULL COLLATE pg_catalog."C",
    due_at bigint,
    key_id character varying(32) COLLATE pg_catalog."C",
    unique_key character varying(32) COLLATE pg_catalog."C",
    token bigint,
    claimed_at bigint,
    lease_until bigint,
    worker character varying(200) COLLATE pg_catalog."C",
    cancel_requested smallint,
    record bytea NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0.02', vacuum_truncate='false');
ALTER TABLE ONLY public.afterwork_jobs ALTER COLUMN record SET STORAGE EXTERNAL;
CREATE TABLE public.afterwork_journal (
    id uuid NOT NULL,
    at bigint NOT NULL,
    action character varying(32) NOT NULL COLLATE pg_catalog."C",
    actor character varying(200) NOT NULL COLLATE pg_catalog."C",
    jobs bigint NOT NULL,
    bytes bigint NOT NULL,
    details text NOT NULL,
    queue character varying(100) COLLATE pg_catalog."C",
    reason text
);
CREATE TABLE public.afterwork_locators (
    low_id uuid NOT NULL,
    segment_id uuid NOT NULL,
    high_id uuid NOT NULL,
    fingerprints bytea NOT NULL
);
ALTER TABLE ONLY public.afterwork_locators ALTER COLUMN fingerprints SET STORAGE EXTERNAL;
CREATE TABLE public.afterwork_logs (
    id uuid NOT NULL,
    at bigint NOT NULL,
    level smallint NOT NULL,
    source character varying(32) NOT NULL COLLATE pg_catalog."C",
    message text NOT NULL,
    job_id uuid
);
CREATE TABLE public.afterwork_meta (
    name character varying(32) NOT NULL COLLATE pg_catalog."C",
    value text NOT NULL
);
CREATE TABLE public.afterwork_queues (
    name character varying(100) NOT NULL COLLATE pg_catalog."C",
    paused smallint,
    concurrency integer,
    rate character varying(32) COLLATE pg_catalog."C",
    next_start bigint
);
CREATE TABLE public.afterwork_schedules (
    name character varying(200) NOT NULL COLLATE pg_catalog."C",
    definition bytea NOT NULL,
    next_at bigint NOT NULL,
    terminated character varying(32) COLLATE pg_catalog."C"
);
CREATE TABLE public.afterwork_segments (
    id uuid NOT NULL,
    format smallint NOT NULL,
    queue character varying(100) NOT NULL COLLATE pg_catalog."C",
    status character varying(32) NOT NULL COLLATE pg_catalog."C",
    jobs integer NOT NULL,
    created_min bigint NOT NULL,
    created_max bigint NOT NULL,
    finished_min bigint NOT NULL,
    finished_max bigint NOT NULL,
    archived_min bigint NOT NULL,
    archived_at bigint NOT NULL,
    reason character varying(32) NOT NULL COLLATE pg_catalog."C",
    archived_by character varying(200) NOT NULL COLLATE pg_catalog."C",
    original_bytes bigint NOT NULL,
    stored_bytes bigint NOT NULL,
    codec character varying(32) NOT NULL COLLATE pg_catalog."C",
    checksum character varying(64) NOT NULL COLLATE pg_catalog."C",
    encrypted integer NOT NULL,
    tier character varying(200) NOT NULL COLLATE pg_catalog."C",
    object character varying(1500) NOT NULL COLLATE pg_catalog."C",
    part integer NOT NULL,
    version integer NOT NULL,
    removed text,
    tag_sieve bytea NOT NULL,
    value_sieve bytea
);
ALTER TABLE ONLY public.afterwork_segments ALTER COLUMN tag_sieve SET STORAGE MAIN;
ALTER TABLE ONLY public.afterwork_segments ALTER COLUMN value_sieve SET STORAGE EXTERNAL;
CREATE TABLE public.afterwork_workers (
    name character varying(200) NOT NULL COLLATE pg_catalog."C",
    expires_at bigint NOT NULL,
    details text NOT NULL
);
INSERT INTO public.afterwork_bodies VALUES ('01a2d608-d5f1-7616-b54e-8163a9a85d6b', '\x28b52ffd64460a0d200066fcc33520678c1b000c40240420042028ad08f8b20db2b5b9319412e95ff41132e0a90983a796e2380525136eafecd6616280a0060030002ba600b200c100e3de1afcb2f7d9eb70e47a687c0a4f4af19d136f8e5a37a316d79a65fe9f3d964fd1ecb7dec290f8070864cf3b19eadef353d775ebe5e19ff8794fcd0138e37a3ff580b317ff40f65d1e4152269fa2b8d66be7acaeaa9a17a6d9f75ca0d33debcd3df59dee1a24c391fbec79a8e7ce9f7af1cb20f9d97f78ee4f7d0743d9d3dd67af433a047aea3d6befb42a8cdb3a9db02e7625accee284976f97b8a6d5d54ce767df7d7f2096e7d26184220b013bacac813b0153b9504ad13461495a4546cbfcd35ab6ebcd696e55aee22e679d379dc8f85e09bb55384137000f0edf5fd42427f56f8fdf26c5d07ecae15ab75e56ad57a51e1c1e1e4f08127432e73a1cc7dde9889fb873f9d9835aa4c1a7a8ad26ee8c6083d83089df44593a69f10327ea1b48e400de3069f06b4c93d89009e83c831308666eeaa2e6f49e3a1fc3009385cb9be6f21eb72e4da46deaa64c13c78f7fa28f316ecdf9ec77225c112c06e9ba5c239c21ded4c848cbc785c1e0f87ca6a66dcc8516970b88c2c809de0119c1dcc6885b782c0b0ec1996c6548d32e9b028d53b930119b5dd358924e72002e30556c3c46a331c1bdc4ddd04772039e48d52c7838760121c229a552d678bccc884a07948aa46d0974f28fc781e9904562234b56148a8506816c262452d60857c109b8e1198c560cdbeb1a283e0b461c15058c86183305244ce70fb073ba0584a5b493134a38930508e97deccd6fc043050d62b63951787094ba49cab7c0288776da6a4e5c6dc5d69ad45ef45e6a2b5b1f6c9db3aa93727766ec7d0192fe680c128fe3820017a05c79dee5e4fe58b08458e376918b16064eab9d47c93bda034b70bdee75f135405834209152e9d01484950d93301410a7618809f989bc6e3f16071dcce771953a8e5242c6a257c126c16a743fe496f94609b7b09a569a16a3221932150de94614d1fc90acad2d0c58c54ad6a6b039c9c248bc006d4ad2ad9a72a4012d1e9e56782a5d1c3be9003d524fcde7910b100158a82119929290cc0422b991c226079022119932f31220f324c530240331048831c8085346e0941347615d85ab01f2c340f703cb14a7f09b0d20631583eafc77a521bed268a0c01d345156ad9a3ac7dff37b05c7e357f73c1b1d1ac2755e1ecd930f04ccf6b0234fef08609ca320cfe4e26391c410255c73fca7d940a6b22028f76991c1cd49c2d9cdad0ffbe60666668aabe8d66d459175bad69f8aa4a115c97ce13609086a765ccec6a7c22e26c00efce3201bb5fd1a10ecd85be5c47643f54a5a1643c674200208e46d9ebdd5068f8e1dfe6c46ad3c81f7f3e41dd6dc9002d852801950306387064dbc80dd5e056980dcfc');
INSERT INTO public.afterwork_locators VALUES ('01a2d608-d5af-73d6-8956-edbc9460533f', '01a2d608-d5f1-7616-b54e-8163a9a85d6b', '01a2d608-d5b1-74b3-857a-ebaf7a05c102', '\x60533fd72c2605c102');
INSERT INTO public.afterwork_meta VALUES ('version', '1');
INSERT INTO public.afterwork_meta VALUES ('role', 'archive');
INSERT INTO public.afterwork_meta VALUES ('name', 'test_1-9b97ec54');
INSERT INTO public.afterwork_meta VALUES ('epoch', '0');
INSERT INTO public.afterwork_segments VALUES ('01a2d608-d5f1-7616-b54e-8163a9a85d6b', 1, 'default', 'completed', 3, 1780448400352271, 1780448400354001, 1780448400382588, 1780448400385838, 1780448400401579, 1780448400401579, 'automatic', 'worker_pool', 2886, 1039, 'zstd', '7b90e75b19e3abeacde167db09baf8d9aca6f3754fd73867820abdae29371566', 1, 'local', 'test_0-bb0325f0/01a2d608-d5f1-7616-b54e-8163a9a85d6b', 0, 1, NULL, '\x6100ce', '\xff');
ALTER TABLE ONLY public.afterwork_activity
    ADD CONSTRAINT afterwork_activity_pkey PRIMARY KEY (minute, queue, outcome, bucket);
ALTER TABLE ONLY public.afterwork_bodies
    ADD CONSTRAINT afterwork_bodies_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.afterwork_erased
    ADD CONSTRAINT afterwork_erased_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.afterwork_finished
    ADD CONSTRAINT afterwork_finished_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.afterwork_floors
    ADD CONSTRAINT afterwork_floors_pkey PRIMARY KEY (queue);
ALTER TABLE ONLY public.afterwork_garbage
    ADD CONSTRAINT afterwork_garbage_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.afterwork_holds
    ADD CONSTRAINT afterwork_holds_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.afterwork_jobs
    ADD CONSTRAINT afterwork_jobs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.afterwork_journal
    ADD CONSTRAINT afterwork_journal_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.afterwork_locators
    ADD CONSTRAINT afterwork_locators_pkey PRIMARY KEY (low_id, segment_id);
ALTER TABLE ONLY public.afterwork_logs
    ADD CONSTRAINT afterwork_logs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.afterwork_meta
    ADD CONSTRAINT afterwork_meta_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.afterwork_queues
    ADD CONSTRAINT afterwork_queues_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.afterwork_schedules
    ADD CONSTRAINT afterwork_schedules_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.afterwork_segments
    ADD CONSTRAINT afterwork_segments_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.afterwork_workers
    ADD CONSTRAINT afterwork_workers_pkey PRIMARY KEY (name);
CREATE INDEX afterwork_finished_age ON public.afterwork_finished USING btree (queue, status, finished_at);
CREATE INDEX afterwork_jobs_due ON public.afterwork_jobs USING btree (due_at) WHERE (due_at IS NOT NULL);
CREATE INDEX afterwork_jobs_turn ON public.afterwork_jobs USING btree (state, queue, turn);
CREATE UNIQUE INDEX afterwork_jobs_unique ON public.afterwork_jobs USING btree (unique_key) WHERE (unique_key IS NOT NULL);
CREATE INDEX afterwork_journal_action ON public.afterwork_journal USING btree (action, at);
CREATE INDEX afterwork_locators_segment ON public.afterwork_locators USING btree (segment_id);
CREATE INDEX afterwork_logs_at ON public.afterwork_logs USING btree (at);
CREATE INDEX afterwork_segments_object ON public.afterwork_segments USING btree (object);
CREATE TRIGGER afterwork_wake AFTER INSERT ON public.afterwork_jobs FOR EACH STATEMENT EXECUTE FUNCTION public.afterwork_wake();
