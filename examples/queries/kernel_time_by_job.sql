-- How much kernel time each job used, and the five kernels that took the most of it.
WITH jobs AS (
    SELECT process, max(coalesce(job, export)) AS job, bool_and(whole) AS whole FROM processes GROUP BY process
), totals AS (
    SELECT job, name, count(*) AS launches, sum(duration_ns) AS kernel_ns, bool_and(whole) AS whole
    FROM kernels JOIN jobs USING (process)
    GROUP BY job, name
), ordered AS (
    SELECT job, name, launches, kernel_ns,
           sum(kernel_ns) OVER (PARTITION BY job) AS job_ns,
           bool_and(whole) OVER (PARTITION BY job) AS whole,
           row_number() OVER (PARTITION BY job ORDER BY kernel_ns DESC, name) AS place
    FROM totals
)
SELECT job, job_ns, name, launches, kernel_ns, round(100e0 * kernel_ns / nullif(job_ns, 0), 1) AS percent, whole
FROM ordered
WHERE place <= 5
ORDER BY job_ns DESC, job, place
