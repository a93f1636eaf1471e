/* A whole decoder step, from embeddings to logits, by one team of threads. */

typedef struct {
    const Decoder *decoder;
    const Step *step;
    float **turns;
    Task *tasks;
    void **plans;
    Inputs head_inputs;
} StepJob;

/* Adds the last task's output, if there is one, to the residual, and norms that into `inputs`. */
static void join_and_norm(Worker *worker, const StepJob *job, const Task *last, Norm norm, const Inputs *inputs) {
    size_t size = job->decoder->hidden;
    PARALLEL_FOR (worker, token, inputs->count) {
        float *restrict hidden = job->step->hidden + inputs->tokens[token].row * size;
        if (last) {
            float *restrict output = last->out + token * size, scale = job->decoder->residual_scale;
            normalize(last->part->post_norm, output, size, output);
            for (size_t index = 0; index < size; index++) hidden[index] += scale * output[index];
            const float *restrict factor = last->part->block_scale;
            for (size_t index = 0; factor && index < size; index++) hidden[index] *= *factor;
        }
        normalize(norm, hidden, size, inputs->floats + token * size);
        round_token(inputs, token);
    }
}

static void run_step(Worker *worker, const void *argument) {
    const StepJob *job = argument;
    const Decoder *decoder = job->decoder;
    PARALLEL_FOR (worker, token, job->step->tokens)
        for (size_t kind = 0; kind < decoder->rotary_count; kind++)
            for (size_t pair = 0, pairs = decoder->rotaries[kind].dims / 2; pair < pairs; pair++) {
                float angle = job->step->positions[kind].angles[token * pairs + pair];
                job->turns[kind][2 * token * pairs + pair] = cosf(angle) * decoder->rotaries[kind].amplitude;
                job->turns[kind][(2 * token + 1) * pairs + pair] = sinf(angle) * decoder->rotaries[kind].amplitude;
            }
    const Task *last = NULL;
    for (size_t index = 0; index < decoder->part_count; index++) {
        const Task *task = &job->tasks[index];
        join_and_norm(worker, job, last, task->part->norm, &task->inputs);
        task->part->kind->run(worker, task, job->plans[index]);
        last = task;
    }
    join_and_norm(worker, job, last, decoder->final_norm, &job->head_inputs);
    project(worker, &decoder->head, job->head_inputs, decoder->logit_softcap, job->step->logits);
}

static Batch plan_batch(Memory *memory, const Step *step, bool only_wanted) {
    Batch batch = {allocate(memory, only_wanted ? step->wanted : step->tokens, sizeof(Token))};
    for (size_t index = 0, row = 0; index < step->sequence_count && !memory->failed; index++) {
        const Sequence *sequence = &step->sequences[index];
        for (size_t offset = only_wanted ? sequence->length - sequence->wanted : 0; offset < sequence->length; offset++)
            batch.tokens[batch.count++] = (Token){sequence, sequence->past + offset, row + offset};
        row += sequence->length;
    }
    return batch;
}

/* Once the last part with a state has taken in all the tokens, only the wanted ones go on. */
static void plan_tasks(Memory *memory, StepJob *job, size_t threads) {
    const Decoder *decoder = job->decoder;
    const Step *step = job->step;
    size_t rank = 0, taking_all = decoder->part_count;
    for (const Sequence *sequence = step->sequences; sequence < step->sequences + step->sequence_count; sequence++)
        if (sequence->adapter) rank = larger(rank, runs_in(sequence->adapter->rank, FLOAT_ROWS) * FLOAT_ROWS);
    while (taking_all && !decoder->parts[taking_all - 1].buffer_count) taking_all--;

    Batch all = plan_batch(memory, step, false), wanted = plan_batch(memory, step, true);
    Inputs inputs = make_inputs(allocate, memory, all, decoder->hidden, rank);
    float *out = allocate(memory, step->tokens, decoder->hidden * sizeof(float));
    job->head_inputs = inputs_for(inputs, wanted);
    for (size_t index = 0; index < decoder->part_count; index++) {
        const Part *part = &decoder->parts[index];
        void *plan = allocate(memory, 1, part->kind->plan_size);
        if (memory->failed) return;
        job->tasks[index] = (Task){.decoder = decoder,
                                   .step = step,
                                   .part = part,
                                   .threads = threads,
                                   .turns = job->turns,
                                   .inputs = inputs_for(inputs, index < taking_all ? all : wanted),
                                   .onward = index + 1 < taking_all ? all : wanted,
                                   .out = out};
        memory->borrower = index;
        part->kind->plan(&job->tasks[index], memory, job->plans[index] = plan);
    }
}

static bool decode(const Decoder *decoder, const Step *step, int threads) {
    Memory memory = {0};
    StepJob job = {decoder, step};
    job.turns = allocate(&memory, decoder->rotary_count, sizeof *job.turns);
    for (size_t kind = 0; kind < decoder->rotary_count && !memory.failed; kind++)
        job.turns[kind] = allocate(&memory, step->tokens, decoder->rotaries[kind].dims * sizeof(float));
    job.tasks = allocate(&memory, decoder->part_count, sizeof *job.tasks);
    job.plans = allocate(&memory, decoder->part_count, sizeof *job.plans);
    plan_tasks(&memory, &job, threads);
    if (!memory.failed) {
        run_team(threads, run_step, &job);
        if (step->head_inputs)
            memcpy(step->head_inputs, job.head_inputs.floats, step->wanted * decoder->hidden * sizeof(float));
    }
    return free_memory(&memory);
}
